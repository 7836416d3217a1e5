"""Count the marked tokens since the last reset, after Golovneva et al. 2024: `|x..xx.?3|.x?1|..?0`."""

import numpy as np

from data_modules.tasks.example import Drawn


def count(rng: np.random.Generator, size: int) -> Drawn:
    """Each of three paragraphs mixes 0 to 5 `x` with up to 8 dots for each unit of size, and ends with their count."""
    paragraphs = []
    for marked, ignored in rng.integers([6, 8 * size + 1], size=(3, 2)):
        mixed = rng.permutation([ord("x")] * marked + [ord(".")] * ignored).astype(int).tolist()
        paragraphs.append([ord("|"), *mixed, ord("?"), ord(str(marked))])
    return paragraphs, (np.cumsum(list(map(len, paragraphs))) - 1).tolist()
