"""Write, ignore and read one bit (Liu et al. 2023): `w1i0i1r1w0i1r0`."""

import numpy as np

from data_modules.tasks.example import Drawn


def flip_flop(rng: np.random.Generator, size: int) -> Drawn:
    """There are 24 instructions for each unit of size, a paragraph each. A read is followed by the last written bit.

    A larger example has no more writes and reads, so the gaps between them grow.
    """
    share = 0.2 / size
    instructions = ["w", *rng.choice(["w", "r", "i"], 24 * size - 2, p=[share, share, 1 - 2 * share]), "r"]
    paragraphs, answers, stored = [], [], 0
    for place, (instruction, bit) in enumerate(zip(instructions, rng.integers(2, size=24 * size), strict=True)):
        if instruction == "w":
            stored = bit
        if instruction == "r":
            bit = stored
            answers.append(2 * place + 1)
        paragraphs.append([ord(instruction), ord(str(bit))])
    return paragraphs, answers
