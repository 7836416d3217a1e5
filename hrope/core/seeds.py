"""Randomness as a function of a seed, a purpose and a place, so that any draw can be made again."""

import hashlib
import json

import numpy as np


def digest(value: object) -> str:
    """A hash of JSON-like data that is the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def derive_seed(seed: int, purpose: str, *where: int | str) -> int:
    """A 63-bit seed that depends on its arguments and on nothing else."""
    return int(digest([seed, purpose, *where])[:16], 16) >> 1


def derive_rng(seed: int, purpose: str, *where: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, *where))
