"""Where the windows for training, validation and the analyses lie in a stream of tokens."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng

T = TypeVar("T")
SHORTEST_TAIL = 64
IGNORED = -100  # a target that does not count in the loss

LabelKey = tuple[int | str, ...]  # names a window, such as ("train", 17). The window's random labels derive from it
# (stream, start, stop, key) -> the coordinates [time, axes] that the model is fed for the tokens from start to stop.
# A job's feed is its `Labeller`.
Feed = Callable[[TokenStream, int, int, LabelKey], np.ndarray]


def document_windows(length: int, context: int) -> list[tuple[int, int]]:
    """The (start, stop) of consecutive windows in one document. A last, shorter window needs 64 tokens."""
    last_start = length - min(SHORTEST_TAIL, context)
    return [(start, min(start + context, length)) for start in range(0, last_start + 1, context)]


def check_trainable(tokens: int, context: int) -> None:
    if tokens <= context:
        raise HropeError(
            f"The training split has {tokens:,} tokens, fewer than one window of {context:,}. "
            "Add text, or lower model.context."
        )


def training_start(tokens: int, context: int, seed: int, index: int) -> int:
    """Where a run's `index`-th training window starts. Each pass over the text has its own order and offset."""
    per_pass = max(1, tokens // context - 1)
    number, place = divmod(index, per_pass)
    return int(_pass_starts(tokens, context, per_pass, seed, number)[place])


@lru_cache(maxsize=4)
def _pass_starts(tokens: int, context: int, per_pass: int, seed: int, number: int) -> np.ndarray:
    rng = derive_rng(seed, "batches", number)
    offset = rng.integers(tokens - per_pass * context)
    return offset + context * rng.permutation(per_pass)


def validation_starts(tokens: int, context: int, most: int | None) -> list[int]:
    """The starts of windows that predict each token once, or of `most` of those windows."""
    return evenly_spread(range(0, tokens - 1, context), most)


def evenly_spread(items: Sequence[T], most: int | None) -> list[T]:
    """At most `most` of the items, at even distances."""
    count = len(items) if most is None else min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]
