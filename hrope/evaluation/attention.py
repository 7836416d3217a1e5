"""From attention to a(i, j), its log, and to sums over pairs of tokens."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.heldout import HeldOutDocument, Window
from data_modules.store.stream import TokenStream
from hrope.core.devices import widest_float
from hrope.evaluation.measurement import Arrays, PerDocument
from hrope.model.subject import Subject

_FLOOR = 1e-37  # where attention has underflowed, and above the diagonal, the log stays finite


def floored_log(attention: Tensor) -> Tensor:
    return attention.clamp(min=_FLOOR).log_()


def log_mean_attention(layers: Iterator[Tensor]) -> Tensor:
    """a(i, j) as [batch, queries, keys]: the log of the attention, after averaging it over layers and heads."""
    first = next(layers)
    total, heads = first.sum(dim=1), first.shape[1]
    del first
    for layer in layers:
        total += layer.sum(dim=1)
        heads += layer.shape[1]
    return floored_log(total.div_(heads))


def labels_of(subject: Subject, window: Window, axis: str) -> Tensor:
    """The coordinate that the model was fed; for a model without it, the true one."""
    return window.coords[:, subject.axes.index(axis)] if subject.sees(axis) else window.true[axis]


class FromAttention(PerDocument):
    """A measurement of a(i, j) in each window of a text. Those of the same text share their pass."""

    def text(self, subject: Subject, document: HeldOutDocument) -> TokenStream:
        return document.load()

    def shared_pass(self) -> Hashable:
        return FromAttention

    def begin(self, subject: Subject) -> tuple[Callable[[Window, Tensor], None], Callable[[], Arrays]]:
        """For one document: a function that takes each window with its a(i, j), and one that gives the arrays."""
        raise NotImplementedError

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        return self.measure_with([], subject, document)[0]

    def measure_with(self, others: Sequence[Any], subject: Subject, document: HeldOutDocument) -> list[Arrays]:
        begun = [measurement.begin(subject) for measurement in (self, *others)]
        for window in subject.windows_of(self.text(subject, document), document.name):
            log_attention = log_mean_attention(subject.attention_by_layer(window.tokens, window.coords[None]))
            for add, _ in begun:
                add(window, log_attention)
            del log_attention
        return [finish() for _, finish in begun]


class CellSums:
    """Adds up a(i, j) by distance and displacement, on the device. `rows` keeps several apart, such as heads."""

    def __init__(self, context: int, displacements: int, device: str, rows: int = 1) -> None:
        # MPS has no float64, and CUDA has no deterministic form of a weighted bincount.
        on_host = widest_float(device) != torch.float64 or torch.are_deterministic_algorithms_enabled()
        self.device = "cpu" if on_host else device
        self.shape = context, displacements + 2
        self.size = context * (displacements + 2)
        self._sums = torch.zeros(rows, self.size, dtype=torch.float64, device=self.device)
        self._counts = torch.zeros(self.size, dtype=torch.int64, device=self.device)

    def open_window(self, labels: Tensor) -> None:
        """Count the pairs of a window, and remember their cells for `add`."""
        labels, other = labels.to(self.device, torch.int32), self.shape[1] - 1
        position = torch.arange(len(labels), dtype=torch.int32, device=self.device)
        cells = labels[:, None] - labels
        cells.masked_fill_(cells < 0, other).clamp_(max=other)
        # Keys that are not before their query land at distance 0, which `arrays` clears.
        self._cells = cells.add_((position[:, None] - position).clamp_(min=0), alpha=self.shape[1]).flatten()
        self._counts += torch.bincount(self._cells, minlength=self.size)

    def add(self, log_attention: Tensor, row: int = 0) -> None:
        values = log_attention.to(self.device).flatten().double()
        self._sums[row] += torch.bincount(self._cells, values, minlength=self.size)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Sums [rows, distance, displacement] and counts [distance, displacement]."""
        sums, counts = (
            self._sums.view(-1, *self.shape).cpu().numpy(),
            self._counts.view(self.shape).cpu().numpy(),
        )
        sums[:, 0], counts[0] = 0, 0
        return sums, counts.astype(np.int32)
