"""What the well keeps of each document. Both kinds of sums come from one pass through the model."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from data_modules.heldout import Window
from hrope.evaluation.attention import CellSums, FromAttention, labels_of
from hrope.evaluation.measurement import Arrays
from hrope.model.subject import Subject
from hrope.stats.within import REACH, SIZE, window_products


class WellCells(FromAttention):
    """The summed log attention and the number of pairs in each cell: one token distance at one displacement."""

    axis: str
    displacements: int

    def begin(self, subject: Subject) -> tuple[Callable[[Window, Tensor], None], Callable[[], Arrays]]:
        cells = CellSums(subject.context, self.displacements, subject.device)

        def add(window: Window, log_attention: Tensor) -> None:
            cells.open_window(labels_of(subject, window, self.axis))
            cells.add(log_attention)

        def finish() -> Arrays:
            sums, counts = cells.arrays()
            return {"sums": sums[0].astype(np.float32), "counts": counts}

        return add, finish


class WithinProducts(FromAttention):
    """The within-query fit's sums, by [with, without] a window's first token and by [the model's own, true] labels."""

    axis: str

    def begin(self, subject: Subject) -> tuple[Callable[[Window, Tensor], None], Callable[[], Arrays]]:
        totals = {"products": np.zeros((2, 2, SIZE, SIZE)), "pairs": np.zeros((2, 2, REACH))}

        def add(window: Window, log_attention: Tensor) -> None:
            a, own = log_attention[0].cpu().numpy(), labels_of(subject, window, self.axis).numpy()
            true = window.true[self.axis].numpy() if self.axis in window.true else 0 * own
            labellings = [own] if np.array_equal(own, true) else [own, true]
            for first in (0, 1):
                products, pairs = window_products(a[first:, first:], [labels[first:] for labels in labellings])
                totals["products"][first] += products
                totals["pairs"][first] += pairs

        return add, lambda: totals
