"""Which of several statistics predicts an outcome over a few cases, such as corpora?"""

import math
from itertools import permutations

import numpy as np

from hrope.core.seeds import derive_rng

_MOST_ORDERS = 400_000  # every order of up to nine cases; for more, this many at random


def rank_test(statistics: np.ndarray, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spearman's correlation of each of statistics [statistics, cases] with outcome [cases], and its p.

    The p is two-sided and corrected for their number: it is the share of the outcome's orders in which
    any statistic does as well as this one does (Westfall and Young).
    """
    values = np.vstack((statistics, outcome))
    ranks = np.sign(values[:, :, None] - values[:, None]).sum(axis=2, dtype=float)  # about their mean, with ties shared
    ranks /= np.linalg.norm(ranks, axis=1, keepdims=True)
    ranks, own = ranks[:-1], ranks[-1]
    if math.factorial(len(own)) <= _MOST_ORDERS:
        orders = np.array(list(permutations(own.tolist())))
    else:
        orders = np.vstack((own, derive_rng(0, "orders").permuted(np.tile(own, (_MOST_ORDERS, 1)), axis=1)))
    correlations, best = ranks @ own, np.abs(orders @ ranks.T).max(axis=1)
    return correlations, (best >= np.abs(correlations)[:, None] - 1e-9).mean(axis=1)


def left_out_errors(statistic: np.ndarray | None, outcome: np.ndarray) -> np.ndarray:
    """Each case's outcome less its prediction from the others: by a straight line, or with no statistic their mean."""
    columns = np.ones((len(outcome), 1)) if statistic is None else np.c_[np.ones(len(outcome)), statistic]
    others = ~np.eye(len(outcome), dtype=bool)
    fits = [np.linalg.lstsq(columns[kept], outcome[kept], rcond=None)[0] for kept in others]
    return outcome - (columns * fits).sum(axis=1)
