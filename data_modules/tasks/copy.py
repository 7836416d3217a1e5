"""Copy a paragraph: `|abdca|abdca`."""

import numpy as np

from data_modules.tasks.example import Drawn, letters


def copy(rng: np.random.Generator, size: int) -> Drawn:
    """The second paragraph repeats the first, which has 9 to 16 letters for each unit of size.

    There are only four letters, so a model cannot find its place in the original by the last letter alone.
    """
    length = int(rng.integers(8 * size, 16 * size)) + 1
    paragraph = [ord("|"), *letters(rng, 4, length)]
    return [paragraph, paragraph], range(length + 2, 2 * length + 2)
