"""What an encoding hands to a training step beside its output: an added loss, and values to log."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ADDED_LOSS = "added_loss"  # the name under which the added loss is kept and logged


class Collector:
    """Takes the values of `Encoding.add_loss` and `Encoding.log` during one forward pass."""

    active: "Collector | None" = None  # outside a training step there is none, and the values are dropped
    share = 1.0  # of the batch's tokens that the encoding is being run on

    def __init__(self) -> None:
        self._taken: dict[str, list[tuple[Tensor, float]]] = defaultdict(list)

    @classmethod
    def take(cls, name: str, value: Tensor) -> None:
        if cls.active:
            cls.active._taken[name].append((value, cls.share))

    def values(self) -> dict[str, Tensor]:
        """Return the sum of the added losses, and the mean of each logged value over the layers that log it."""
        values = {}
        for name, taken in self._taken.items():
            total = torch.stack([share * value.float().mean() for value, share in taken]).sum()
            values[name] = total if name == ADDED_LOSS else total / sum(share for _, share in taken)
        return values


@contextmanager
def collecting() -> Iterator[Collector]:
    Collector.active = Collector()
    try:
        yield Collector.active
    finally:
        Collector.active = None
        Collector.share = 1.0


def hand_over(name: str, value: Tensor) -> None:
    """Give a value to the active collector. This ends a compiled graph, which must not depend on the collector."""
    take = torch.compiler.disable(Collector.take) if torch.compiler.is_compiling() else Collector.take
    take(name, value)
