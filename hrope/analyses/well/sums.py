"""What the well keeps of each document: sums of a(i, j), made on the model's device."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from hrope.core.devices import widest_float
from hrope.evaluation.attention import WindowMeasurement, WindowOutputs, is_hidden, labels_of
from hrope.evaluation.measurement import Arrays
from hrope.model.subject import Subject
from hrope.stats.within import REACH, SIZE, AttentionSums, masked_products, run_starts, window_products


def summing_device(device: str) -> str:
    """MPS has no float64, and CUDA is slow at sums by index that must repeat their bits."""
    on_host = widest_float(device) != torch.float64 or torch.are_deterministic_algorithms_enabled()
    return "cpu" if on_host else device


@lru_cache(maxsize=1)
def _pairs(context: int, device: str) -> tuple[Tensor, Tensor]:
    """Each query with each earlier key. A shorter window's pairs are the first ones of these."""
    queries, keys = torch.tril_indices(context, context, -1, dtype=torch.int32).to(device)
    return queries, keys


class PairCells:
    """The cell of each pair of tokens in a window: its token distance by its displacement."""

    def __init__(self, labels: Tensor, context: int, displacements: int, device: str) -> None:
        self.device, self.shape, length = summing_device(device), (context, displacements + 2), len(labels)
        queries, keys = (index[: length * (length - 1) // 2] for index in _pairs(context, self.device))
        labels, other = labels.to(self.device, torch.int32), displacements + 1
        cells = labels.index_select(0, queries) - labels.index_select(0, keys)
        self._cells = (
            cells.masked_fill_(cells < 0, other).clamp_(max=other).add_(queries - keys, alpha=other + 1).long()
        )
        self._places = keys.add(queries, alpha=length)

    def pairs_of(self, matrices: Tensor) -> Tensor:
        """[rows, time, time] -> [rows, pairs]"""
        return matrices.to(self.device).flatten(1).index_select(1, self._places)

    def add_up(self, values: Tensor) -> Tensor:
        """[rows, pairs] -> [rows, distance, displacement]"""
        values, (rows, _) = values.double(), values.shape
        sums = values.new_zeros(rows, self.shape[0] * self.shape[1])
        return sums.scatter_add_(1, self._cells.expand(rows, -1), values).view(rows, *self.shape)


class WellCells(WindowMeasurement):
    """The summed log attention and the number of pairs in each cell: one token distance at one displacement."""

    axis: str
    displacements: int

    def zeros(self, subject: Subject) -> Arrays:
        shape = subject.context, self.displacements + 2
        return {"sums": np.zeros(shape, np.float32), "counts": np.zeros(shape, np.int32)}

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        labels = labels_of(subject, outputs.window, self.axis)
        cells = PairCells(labels, subject.context, self.displacements, subject.device)
        log_attention = cells.pairs_of(outputs.log_attention[None])
        visible = ~is_hidden(log_attention)
        sums, counts = cells.add_up(torch.cat((log_attention.where(visible, 0), visible))).cpu().numpy()
        return {"sums": sums, "counts": counts}


def within_products(log_attention: Tensor, labellings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The `window_products` of a(i, j)."""
    *heads, length, _ = log_attention.shape  # it is one matrix, or one for each head
    a = log_attention.to(torch.float64, copy=True).contiguous().view(-1, length, length).tril_(-1)
    if (hidden := is_hidden(a)).any():
        products, pairs = masked_products(a.cpu().numpy(), hidden.cpu().numpy(), labellings)
    else:
        products, pairs = window_products(_attention_sums(a, labellings), labellings)
    return products.reshape(2, len(labellings), *heads, SIZE, SIZE), pairs


def _attention_sums(a: Tensor, labellings: Sequence[np.ndarray]) -> AttentionSums:
    """Overwrites `a` [heads, time, time]. Every pair is read on its device, and few numbers leave it."""
    length = a.shape[-1]
    flat, ends = a.flatten(1), [np.append(run_starts(labels)[1:], length) - 1 for labels in labellings]
    # In rows that are one longer, each distance falls into a column of its own, the longest first.
    columns = flat[:, :-1].view(len(a), length - 1, length + 1).sum(dim=1)
    small = torch.cat((columns, torch.linalg.vector_norm(flat, dim=1, keepdim=True) ** 2, a[:, :, 0]), dim=1)
    up_to_ends = a.cumsum_(dim=2)[:, :, torch.from_numpy(np.concatenate(ends))].cpu().numpy()
    by_column, squares, first_key = np.split(small.cpu().numpy(), [length + 1, length + 2], axis=1)
    by_runs = [np.diff(part, prepend=0) for part in np.split(up_to_ends, np.cumsum(list(map(len, ends))), axis=2)[:-1]]
    return AttentionSums(np.c_[np.zeros(len(a)), by_column[:, :1:-1]], squares[:, 0], first_key, by_runs)


class WithinProducts(WindowMeasurement):
    """The within-query fit's sums, by [with, without] a window's first token and by [the model's own, true] labels."""

    axis: str

    def zeros(self, subject: Subject) -> Arrays:
        return {"products": np.zeros((2, 2, SIZE, SIZE)), "pairs": np.zeros((2, 2, REACH))}

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        window, own = outputs.window, labels_of(subject, outputs.window, self.axis).numpy()
        true = window.true[self.axis].numpy() if self.axis in window.true else 0 * own
        log_attention = outputs.log_attention.to(summing_device(subject.device))
        products, pairs = within_products(log_attention, [own] if np.array_equal(own, true) else [own, true])
        return {"products": products, "pairs": pairs}  # one labelling stands for both
