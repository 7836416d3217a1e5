"""Means over documents, and sums and differences of them."""

from typing import NamedTuple

import numpy as np

from hrope.stats.intervals import Estimate, Sampling


class Term(NamedTuple):
    """`factor` times the total of `sums` over the total of `counts`. Both are [documents]."""

    sums: np.ndarray
    counts: np.ndarray
    factor: float = 1.0

    def __neg__(self) -> "Term":
        return self._replace(factor=-self.factor)


def divide(top: np.ndarray, bottom: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    shape = np.broadcast_shapes(np.shape(top), np.shape(bottom))
    return np.divide(top, bottom, out=np.full(shape, float(otherwise)), where=bottom != 0)


def estimate_terms(per_seed: list[list[Term]], sampling: Sampling) -> Estimate:
    """The sum of each seed's terms. All terms see the same resampled documents, so differences are paired."""
    resampling = sampling.resample(np.any([term.counts > 0 for terms in per_seed for term in terms], axis=0))
    weights = resampling.weights
    replicates = [
        np.sum([term.factor * divide(weights @ term.sums, weights @ term.counts) for term in terms], axis=0)
        for terms in per_seed
    ]
    return resampling.estimate(np.stack(replicates, axis=1))
