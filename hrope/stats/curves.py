"""U(k), the change of log attention with displacement, from sums and counts per document."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from hrope.stats.intervals import divide


@dataclass(frozen=True)
class Cells:
    """Sums and counts as [documents, distance, displacement]. The last column gathers all other displacements."""

    sums: np.ndarray
    counts: np.ndarray

    @cached_property
    def pairs(self) -> np.ndarray:
        return self.counts.sum(axis=0)

    @cached_property
    def documents(self) -> np.ndarray:
        return np.count_nonzero(self.counts, axis=0)


class Estimator(Protocol):
    """A way to get U(1) to U(reach) for several arms of one seed, on cells that the full sample decides."""

    supported: np.ndarray  # [reach]
    contributes: np.ndarray  # [documents, reach]

    def curves(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """U [arms, replicates, reach], NaN where a replicate has no pairs, and its pairs [replicates, reach]."""
        ...


def shared_pairs(counts: list[np.ndarray]) -> np.ndarray:
    """The weight of a cell that several arms share: the harmonic mean of their counts, and 0 if any has none."""
    if len(counts) == 1:
        return counts[0]
    with np.errstate(divide="ignore"):
        return np.divide(len(counts), sum(1 / count for count in counts))


def supported_cells(pairs: np.ndarray, documents: np.ndarray, min_pairs: int, min_documents: int) -> np.ndarray:
    """Where displacements 1, 2, ... can be compared with displacement 0: both need enough pairs and documents.

    The counts are [distance, displacement from 0], and the result is [distance, displacement from 1].
    """
    enough = (pairs >= min_pairs) & (documents >= min_documents)
    return enough[:, 1:] & enough[:, :1]


class Exact:
    """Compares each displacement with displacement 0 at exactly the same token distance."""

    def __init__(self, arms: list[Cells], min_pairs: int, min_documents: int, reach: int) -> None:
        self.arms = arms
        usable = [supported_cells(a.pairs, a.documents, min_pairs, min_documents)[:, :reach] for a in arms]
        self.distance, column = np.nonzero(np.all(usable, axis=0))
        self.displacement = column + 1
        self.base_distance, self.base_of_cell = np.unique(self.distance, return_inverse=True)
        self.to_curve = np.eye(reach)[column]  # [cells, reach]
        self.supported: np.ndarray = np.any(self.to_curve, axis=0)
        present = np.any(
            [a.counts[:, self.distance, self.displacement] + a.counts[:, self.distance, 0] for a in arms],
            axis=0,
        )
        self.contributes = present @ self.to_curve > 0

    def curves(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        differences, counts = [], []
        for arm in self.arms:
            count = weights @ arm.counts[:, self.distance, self.displacement]
            base_count = weights @ arm.counts[:, self.base_distance, 0]
            difference = divide(weights @ arm.sums[:, self.distance, self.displacement], count, 0)
            difference -= divide(weights @ arm.sums[:, self.base_distance, 0], base_count, 0)[:, self.base_of_cell]
            if not base_count.all():
                count *= (base_count > 0)[:, self.base_of_cell]  # an emptied cell has no weight
            differences.append(difference)
            counts.append(count)
        weight = shared_pairs(counts)
        pairs = weight @ self.to_curve
        return np.stack([divide((difference * weight) @ self.to_curve, pairs) for difference in differences]), pairs


class Linear:
    """The mean residual from one straight line of log attention against distance, fitted to all pairs."""

    def __init__(self, arms: list[Cells], min_pairs: int, min_documents: int, reach: int) -> None:
        self.arms, self.columns = arms, slice(1, reach + 1)
        counts = np.array([arm.counts.sum(axis=1)[:, self.columns] for arm in arms])
        enough = (counts.sum(axis=1) >= min_pairs) & (np.count_nonzero(counts, axis=1) >= min_documents)
        self.supported: np.ndarray = np.all(enough, axis=0)
        self.contributes = np.any([arm.counts.any(axis=(1, 2)) for arm in arms], axis=0)[:, None] & self.supported

    def curves(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curves, counts = [], []
        for arm in self.arms:
            d = np.arange(arm.counts.shape[1], dtype=np.float64)
            n, sum_d, sum_dd = (weights @ (d**power @ arm.counts) for power in range(3))
            sum_a, sum_ad = (weights @ (d**power @ arm.sums) for power in range(2))
            total, mean_d, mean_dd, mean_a, mean_ad = (
                x.sum(axis=1, keepdims=True) for x in (n, sum_d, sum_dd, sum_a, sum_ad)
            )
            mean_d, mean_dd, mean_a, mean_ad = (divide(x, total) for x in (mean_d, mean_dd, mean_a, mean_ad))
            slope = divide(mean_ad - mean_a * mean_d, mean_dd - mean_d**2)
            count = n[:, self.columns] * self.supported
            curves.append(divide((sum_a - n * mean_a - slope * (sum_d - n * mean_d))[:, self.columns], count))
            counts.append(count)
        return np.stack(curves), shared_pairs(counts)
