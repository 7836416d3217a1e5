"""Which tokens make up each training, validation and analysis window."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng

SHORTEST_TAIL = 64
IGNORED = -100  # a target that does not count in the loss

# (stream, start, stop, what the window's random labels derive from) -> coordinates [time, axes]
Feed = Callable[[TokenStream, int, int, tuple[int | str, ...]], np.ndarray]


def document_windows(length: int, context: int) -> list[tuple[int, int]]:
    """Consecutive (start, stop) within one document. Its tail counts from 64 tokens up."""
    spans = [(start, min(start + context, length)) for start in range(0, length, context)]
    return [(start, stop) for start, stop in spans if stop - start >= min(SHORTEST_TAIL, context)]


def check_trainable(tokens: int, context: int) -> None:
    if tokens <= context:
        raise HropeError(
            f"The training split has {tokens:,} tokens, fewer than one window of {context:,}. "
            "Add text, or lower model.context."
        )


def training_start(tokens: int, context: int, seed: int, index: int) -> int:
    """Where the run's `index`-th training window starts. Each pass has its own order and phase."""
    per_pass = max(1, tokens // context - 1)
    number, place = divmod(index, per_pass)
    return int(_pass_starts(tokens, context, per_pass, seed, number)[place])


@lru_cache(maxsize=4)
def _pass_starts(tokens: int, context: int, per_pass: int, seed: int, number: int) -> np.ndarray:
    rng = derive_rng(seed, "batches", number)
    phase = rng.integers(tokens - per_pass * context)
    return phase + context * rng.permutation(per_pass)


def validation_starts(tokens: int, context: int, most: int | None) -> list[int]:
    """Windows that predict each token once; with `most`, an evenly spread selection of them."""
    starts = np.arange(0, tokens - 1, context)
    if most is not None and len(starts) > most:
        starts = starts[np.arange(most) * len(starts) // most]
    return starts.tolist()
