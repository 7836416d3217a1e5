"""Flip-flop at the length and shares of the PaTH paper (Yang et al. 2025), for docs/leaderboard.md."""

from numpy.random import Generator

from data_modules.tasks import Drawn

INSTRUCTIONS = 256  # of two tokens each
# Every example is equally long, so a task's three sizes stand for the paper's three tests: as trained, sparse, dense.
SHARE_OF_IGNORES = {1: 0.8, 2: 0.98, 4: 0.1}


def published(rng: Generator, size: int) -> Drawn:
    """The first instruction is a write and the last a read. Between them, writes and reads are equally likely."""
    ignores = SHARE_OF_IGNORES[size]
    shares = [(1 - ignores) / 2, (1 - ignores) / 2, ignores]
    instructions = ["w", *rng.choice(["w", "r", "i"], INSTRUCTIONS - 2, p=shares), "r"]
    paragraphs: list[list[int]] = []
    answers = []
    for instruction, bit in zip(instructions, rng.integers(2, size=INSTRUCTIONS), strict=True):
        if instruction == "w":
            stored = bit
        if instruction == "r":
            bit = stored
            answers.append(2 * len(paragraphs) + 1)
        paragraphs.append([ord(instruction), ord(str(bit))])
    return paragraphs, answers
