"""How far a depth varies between corpora, and the ratio of two such ranges."""

import math
from dataclasses import replace

import numpy as np

from hrope.stats.intervals import Estimate, Resampling, estimate_sum

_RATIOS = np.concatenate(([0], np.geomspace(1e-2, 1e3, 1200)))


def _extremes(per_corpus: list[np.ndarray]) -> list[np.ndarray]:
    """Each corpus's share in the range: plus for the highest, minus for the lowest, nothing for the rest."""
    order = np.argsort([replicates[0].mean() for replicates in per_corpus], kind="stable")
    return [replicates * (int(i == order[-1]) - int(i == order[0])) for i, replicates in enumerate(per_corpus)]


def value_range(samples: list[Resampling], per_corpus: list[np.ndarray]) -> Estimate:
    return estimate_sum(list(zip(samples, _extremes(per_corpus), strict=True)))


def range_ratio(samples: list[Resampling], tops: list[np.ndarray], bottoms: list[np.ndarray]) -> Estimate:
    """Fieller's interval: the ratios r for which the interval of `top - r * bottom` holds zero.

    Where the lower range could be zero, no ratio is too large, and the upper end is infinite.
    """
    top, bottom = value_range(samples, tops), value_range(samples, bottoms)
    if not bottom.value > 0:
        return top.blank()
    parts = [
        (sample, a[: 1 + sample.n_units], b[: 1 + sample.n_units])
        for sample, a, b in zip(samples, _extremes(tops), _extremes(bottoms), strict=True)
    ]
    ratio = top.value / bottom.value
    held = [ratio, *(r for r in _RATIOS if not estimate_sum([(s, a - r * b) for s, a, b in parts]).resolved)]
    high = max(held) if bottom.resolved else math.inf
    return replace(top.blank(), value=ratio, low=float(min(held)), high=float(high))
