"""Repeat the row two above, in a ragged table: `|cab|ddacb|bca|ddacb`."""

import numpy as np

from data_modules.tasks.example import Drawn, letters


def table(rng: np.random.Generator, size: int) -> Drawn:
    """Two to four rows have 3 to 8 letters for each unit of size. A last row repeats the one two above it."""
    rows = [[ord("|"), *letters(rng, 4, n)] for n in rng.integers(3 * size, 8 * size + 1, rng.integers(2, 5))]
    start = sum(map(len, rows))
    return [*rows, rows[-2]], range(start + 1, start + len(rows[-2]))
