"""A task from outside hrope.

hrope-train -m task=my_tasks.reverse model=rope_2d,random_rope_2d seed=0,1,2
"""

import numpy as np


def reverse(rng: np.random.Generator, size: int) -> tuple[list[list[int]], range]:
    """The second paragraph is the first one backwards. The token 0 opens each."""
    length = rng.integers(6 * size, 12 * size + 1)
    digits = rng.integers(1, 9, length).tolist()
    return [[0, *digits], [0, *digits[::-1]]], range(length + 2, 2 * length + 2)
