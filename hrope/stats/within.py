"""W(k), the within-query curve: log attention by displacement, with the effects of query and distance taken out.

Each window is fitted by least squares on a free effect for each query, a free effect for each token distance, and an
indicator for each displacement. The indicators' coefficients, W(k), are shared by all windows. So a window gives
only the cross products of the indicators and the log attention, once both effects have been taken out of them.

`masked_products` computes those products pair by pair, for any set of visible pairs. `window_products` is the fast
path for a window in which no pair is hidden.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hrope.stats.intervals import SIGNS, Estimate, Sampling

REACH = 12  # the displacements with an indicator of their own; one more indicator gathers all others but 0
DEPTH_RANGE = 3  # the depth is the mean of W(1) to W(3)
SIZE = REACH + 2  # the variables: the indicators, then the log attention
_RIDGE = 1e-11
_NEGLIGIBLE = 1e-12  # relative to the number of pairs, an eigenvalue this small is rounding


def _indicator(displacement: np.ndarray) -> np.ndarray:
    """The number of a displacement's indicator. Displacement 0 gets the number 0, which has no indicator."""
    return np.where(displacement < 0, REACH + 1, np.minimum(displacement, REACH + 1))


def _by_head(products: np.ndarray) -> np.ndarray:
    """Split the cross products of the indicators and several heads' log attention into [heads, SIZE, SIZE].

    The heads share the indicators, whose effects are most of the work.
    """
    variables = np.array([[*range(SIZE - 1), head] for head in range(SIZE - 1, len(products))])
    return products[variables[:, :, None], variables[:, None]]


def masked_products(
    log_attention: np.ndarray, hidden: np.ndarray, labellings: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The cross products [heads, SIZE, SIZE] of one window [heads, time, time], and its pairs by displacement [REACH].

    Both have two further axes in front: [with, without] the window's first token, and the labelling. Hidden pairs are
    left out. Where the heads differ in their masks, the pairs are those of the head that has the most.
    """
    heads, length, _ = hidden.shape
    products = np.empty((2, len(labellings), heads, SIZE, SIZE))
    pairs = np.zeros((2, len(labellings), REACH))
    sharing_a_mask = [range(heads)] if (hidden == hidden[0]).all() else [[head] for head in range(heads)]
    for peers, skip, (number, labels) in product(sharing_a_mask, range(2), enumerate(labellings)):
        query, key = np.nonzero(np.tril(~hidden[peers[0]], -1) & (np.arange(length) >= skip))
        indicators = np.eye(SIZE)[_indicator(labels[query] - labels[key]), 1:]
        variables = np.column_stack((indicators, *(log_attention[head, query, key] for head in peers)))
        products[skip, number, peers] = _by_head(_without_effects(variables, query, query - key))
        pairs[skip, number] = np.maximum(pairs[skip, number], indicators.sum(axis=0)[:REACH])
    return products, pairs


def _without_effects(variables: np.ndarray, query: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """The cross products of `variables` [pairs, columns], less what the queries and the distances explain."""
    of_query = _membership(query)
    of_distance = _membership(distance)
    keys_of_query = of_query.sum(axis=1)[:, None]
    centred = variables - of_query.T @ (of_query @ variables / keys_of_query)
    both = (of_query @ of_distance.T).toarray()
    # The distances' effects are decided only up to a constant, which a tiny ridge settles.
    normal = np.diag(of_distance.sum(axis=1) + _RIDGE) - both.T @ (both / keys_of_query)
    by_distance = of_distance @ centred
    return centred.T @ centred - by_distance.T @ np.linalg.solve(normal, by_distance)


def _membership(groups: np.ndarray) -> csr_array:
    """A matrix [groups, pairs] with a 1 for the group of each pair."""
    names, group = np.unique(groups, return_inverse=True)
    return csr_array((np.ones(len(group)), (group, np.arange(len(group)))), shape=(len(names), len(group)))


class AttentionSums(NamedTuple):
    """All that `window_products` needs of a window's log attention, over the pairs whose key is before their query."""

    by_distance: np.ndarray  # [heads, distance]
    squares: np.ndarray  # [heads]
    first_key: np.ndarray  # [heads, query]
    by_runs: list[np.ndarray]  # for each labelling: [heads, query, run of keys with one label]


def run_starts(labels: np.ndarray) -> np.ndarray:
    """The position at which each run of equal labels begins."""
    return np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))


def window_products(sums: AttentionSums, labellings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """What `masked_products` gives for a window without hidden pairs, from a few sums of its log attention."""
    by_distance, squares, first_key, by_runs = sums
    by_query = by_runs[0].sum(axis=-1)
    heads = len(squares)
    products = np.empty((2, len(labellings), heads, SIZE, SIZE))
    pairs = np.empty((2, len(labellings), REACH))
    for number, labels in enumerate(labellings):
        starts = run_starts(labels)
        indicator = _indicator(labels[:, None] - labels[starts])  # [query, run]
        # The log attention's own products: with each indicator, and with itself.
        own = np.c_[_sum_by_indicator(indicator, by_runs[number]), squares]
        # The first token's pairs are those of the first key, whose distance is the query's position.
        of_first_key = np.c_[_sum_by_indicator(indicator[:, 0], first_key), (first_key**2).sum(axis=1)]
        with_first = by_query, by_distance, own
        without_first = (by_query - first_key)[:, 1:], (by_distance - first_key)[:, :-1], own - of_first_key
        for skip, (query_sums, distance_sums, own_products) in enumerate((with_first, without_first)):
            query_counts, distance_counts = _indicator_counts(indicator[skip:], np.maximum(starts - skip, 0))
            counts = query_counts.sum(axis=0)
            raw = np.tile(np.diag(np.append(counts, 0)), (heads, 1, 1))
            raw[:, -1] = raw[:, :, -1] = own_products
            effects = _along_effects(np.c_[query_counts, query_sums.T], np.c_[distance_counts, distance_sums.T])
            products[skip, number] = raw - _by_head(effects.T @ effects)
            pairs[skip, number] = counts[:REACH]
    return products, pairs


def _sum_by_indicator(indicator: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Add up each head's values by the indicator of each value, into [heads, indicators]."""
    return np.array([np.bincount(indicator.ravel(), values.ravel(), SIZE)[1:] for values in heads])


def _indicator_counts(indicator: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each indicator's number of pairs by query, and by distance. `indicator` is [query, run of keys]."""
    length = len(indicator)
    query = np.arange(length)[:, None]
    # The keys of each run that lie before each query.
    first = np.minimum(starts, query)
    stop = np.minimum(np.append(starts[1:], length), query)

    def count(rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        flat = np.bincount((rows * SIZE + indicator).ravel(), weights, (length + 1) * SIZE)
        return flat.reshape(-1, SIZE)[:length, 1:]

    # A run of keys covers a range of distances: mark both ends of the range, then add up.
    return count(query, (stop - first).ravel()), (count(query - stop + 1) - count(query - first + 1)).cumsum(axis=0)


def _along_effects(by_query: np.ndarray, by_distance: np.ndarray) -> np.ndarray:
    """Each variable's coordinates in an orthonormal basis of the two effects, from its sums by query and distance.

    Query i has the distances 1 to i. So Helmert's contrast of distance m against all shorter ones, taken over the
    queries from m on, is orthogonal to each query and to every other such contrast: nothing has to be inverted.
    """
    m = np.arange(1.0, len(by_query))[:, None]
    centred = by_distance[1:] - (by_query[1:] / m)[::-1].cumsum(axis=0)[::-1]
    contrasts = (centred.cumsum(axis=0) - m * centred)[1:] / np.sqrt((len(m) + 1 - m) * m * (m - 1))[1:]
    return np.vstack((by_query[1:] / np.sqrt(m), contrasts))


class Products(NamedTuple):
    """The cross products and the pairs of each document, summed over the document's windows."""

    products: np.ndarray  # [documents, SIZE, SIZE]
    pairs: np.ndarray  # [documents, REACH]

    def curves(self, weights: np.ndarray) -> np.ndarray:
        """W [replicates, REACH]. It is NaN where the pairs do not decide it, as when labels follow from distance."""
        total = np.tensordot(weights, self.products, axes=1)
        values, vectors = np.linalg.eigh(total[:, :-1, :-1])
        kept = values > _NEGLIGIBLE * max(1, self.pairs.sum())
        along = np.einsum("rkv,rk->rv", vectors, total[:, :-1, -1]) * kept / np.where(kept, values, 1)
        decided = np.einsum("rkv,rv->rk", vectors**2, kept) > 1 - 1e-6
        return np.where(decided, np.einsum("rkv,rv->rk", vectors, along), np.nan)[:, :REACH]


class WithinCurves:
    """The curves of some conditions, on the same resampled documents.

    `conditions[c][s]` lists the products of condition `c` at seed `s`: one set, or one for each permutation.
    """

    def __init__(
        self, conditions: Sequence[Sequence[Sequence[Products]]], min_documents: int, sampling: Sampling
    ) -> None:
        present = np.array([each.pairs > 0 for seeds in conditions for repeats in seeds for each in repeats])
        self.resampling = sampling.resample(present.sum(axis=(0, 2)) > 0)
        weights = self.resampling.weights
        self._curves = np.array(  # [conditions, seeds, replicates, REACH]
            [[np.mean([each.curves(weights) for each in repeats], axis=0) for repeats in seeds] for seeds in conditions]
        )
        enough = (present.sum(axis=1) >= min_documents).all(axis=0)
        self.supported = enough & np.isfinite(self._curves[:, :, 0]).all(axis=(0, 1))

    def curve_replicates(self) -> dict[int, np.ndarray]:
        """The first condition's W [replicates, seeds], at each displacement that enough documents have."""
        return {int(index) + 1: self._curves[0, :, :, index].T for index in np.flatnonzero(self.supported)}

    def depth(self, factors: Sequence[float] = SIGNS) -> Estimate:
        """The sum of the conditions' depths times the first of the `factors`, one for each condition."""
        depths = self._curves[..., :DEPTH_RANGE].mean(axis=-1)
        estimate = self.resampling.estimate(np.tensordot(factors[: len(depths)], depths, 1).T)
        return estimate if self.supported[:DEPTH_RANGE].all() else estimate.blank()
