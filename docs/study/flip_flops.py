"""Flip-flop at the length and shares of the PaTH paper (Yang et al. 2025), for docs/leaderboard.md."""

from numpy.random import Generator

from data_modules.tasks import Drawn, draw_flip_flop

INSTRUCTIONS = 256  # of two tokens each
# Every example is equally long, so a task's three sizes stand for the paper's three tests: as trained, sparse, dense.
SHARE_OF_IGNORES = {1: 0.8, 2: 0.98, 4: 0.1}


def published(rng: Generator, size: int) -> Drawn:
    return draw_flip_flop(rng, INSTRUCTIONS, (1 - SHARE_OF_IGNORES[size]) / 2)
