"""W(k), the within-query curve: log attention by displacement, with the effects of query and distance taken out.

Each window is fitted by least squares on a free effect for each query, a free effect for each token distance,
and an indicator for each displacement. The indicators' coefficients, W(k), are shared by all windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hrope.stats.intervals import Estimate, Sampling

REACH = 12  # the displacements with an indicator of their own; one more gathers all others but 0
DEPTH_RANGE = 3  # the depth is the mean of W(1) to W(3)
SIZE = REACH + 2  # the indicators, then the log attention
_RIDGE = 1e-11
_NEGLIGIBLE = 1e-12  # of the pairs: an eigenvalue this small is rounding


class AttentionSums(NamedTuple):
    """All that the fit needs of a window's log attention, over the pairs whose key is before their query."""

    by_distance: np.ndarray  # [heads, distance]
    squares: np.ndarray  # [heads]
    first_key: np.ndarray  # [heads, query]
    by_runs: list[np.ndarray]  # for each labelling: [heads, query, run of keys with one label]


def run_starts(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))


def window_products(sums: AttentionSums, labellings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The cross products [heads, SIZE, SIZE] and the pairs at each displacement [REACH] of one window.

    Both come by [with, without] its first token, and by labelling. The products are those of the indicators and
    the log attention, once both effects have been taken out.
    """
    by_distance, squares, first_key, by_runs = sums
    by_query, heads = by_runs[0].sum(axis=-1), len(squares)
    products, pairs = np.empty((2, len(labellings), heads, SIZE, SIZE)), np.empty((2, len(labellings), REACH))
    # The heads share the indicators, whose effects are most of the work. Each then takes those and its own column.
    own = np.c_[np.tile(np.arange(SIZE - 1), (heads, 1)), SIZE - 1 + np.arange(heads)]
    for number, (labels, by_run) in enumerate(zip(labellings, by_runs, strict=True)):
        runs = run_starts(labels)
        column = _column(labels[:, None] - labels[runs])
        with_first = by_query, by_distance, np.c_[_by_indicator(column, by_run), squares]
        # The first token's pairs are the first key's, whose distance is the query's position.
        of_first = np.c_[_by_indicator(column[:, 0], first_key), (first_key**2).sum(axis=1)]
        without = (by_query - first_key)[:, 1:], (by_distance - first_key)[:, :-1], with_first[2] - of_first
        for skip, (a_by_query, a_by_distance, with_a) in enumerate((with_first, without)):
            queries, distances = _indicator_counts(column[skip:], np.maximum(runs - skip, 0))
            counts = queries.sum(axis=0)
            raw = np.tile(np.diag(np.append(counts, 0)), (heads, 1, 1))
            raw[:, -1] = raw[:, :, -1] = with_a
            effects = _along_effects(np.c_[queries, a_by_query.T], np.c_[distances, a_by_distance.T])
            products[skip, number] = raw - (effects.T @ effects)[own[:, :, None], own[:, None]]
            pairs[skip, number] = counts[:REACH]
    return products, pairs


def masked_products(
    log_attention: np.ndarray, hidden: np.ndarray, labellings: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """`window_products` for the pairs of [heads, time, time] that no mask hides. The pairs are any head's most."""
    heads, length, _ = hidden.shape
    products, pairs = np.empty((2, len(labellings), heads, SIZE, SIZE)), np.zeros((2, len(labellings), REACH))
    sharing_a_mask = [range(heads)] if (hidden == hidden[0]).all() else [[head] for head in range(heads)]
    for peers, skip, (number, labels) in product(sharing_a_mask, range(2), enumerate(labellings)):
        query, key = np.nonzero(np.tril(~hidden[peers[0]], -1) & (np.arange(length) >= skip))
        indicators = np.eye(SIZE)[_column(labels[query] - labels[key]), 1:]
        variables = np.column_stack((indicators, *(log_attention[head, query, key] for head in peers)))
        residual = _without_effects(variables, query, query - key)
        for place, head in enumerate(peers):
            own = [*range(SIZE - 1), SIZE - 1 + place]
            products[skip, number, head] = residual[np.ix_(own, own)]
        pairs[skip, number] = np.maximum(pairs[skip, number], indicators.sum(axis=0)[:REACH])
    return products, pairs


def _without_effects(variables: np.ndarray, query: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """The cross products of `variables` [pairs, columns], less what the queries and the distances explain."""
    of_query, of_distance = (_membership(groups) for groups in (query, distance))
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


def _by_indicator(column: np.ndarray, heads: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(column.ravel(), sums.ravel(), SIZE)[1:] for sums in heads])


def _column(displacement: np.ndarray) -> np.ndarray:
    return np.where(displacement < 0, REACH + 1, np.minimum(displacement, REACH + 1))


def _indicator_counts(column: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each indicator's count by query and by distance. `column` names it for each query and run of one label."""
    length = len(column)
    query = np.arange(length)[:, None]
    first, stop = np.minimum(starts, query), np.minimum(np.append(starts[1:], length), query)  # the keys before it

    def count(rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        flat = np.bincount((rows * SIZE + column).ravel(), weights, (length + 1) * SIZE)
        return flat.reshape(-1, SIZE)[:length, 1:]

    # A run of keys covers a range of distances: mark its ends, then add up.
    return count(query, (stop - first).ravel()), (count(query - stop + 1) - count(query - first + 1)).cumsum(axis=0)


def _along_effects(by_query: np.ndarray, by_distance: np.ndarray) -> np.ndarray:
    """Each variable's coordinates in an orthonormal basis of the two effects, from its sums by query and distance.

    Query i has the distances 1 to i. So Helmert's contrast of distance m against all shorter ones, taken over the
    queries from m on, is orthogonal to each query and to every other such contrast: nothing has to be inverted.
    """
    by_query, by_distance = by_query[1:], by_distance[1:]
    m = np.arange(1.0, len(by_query) + 1)[:, None]
    centred = by_distance - (by_query / m)[::-1].cumsum(axis=0)[::-1]
    contrasts = (centred.cumsum(axis=0) - m * centred)[1:] / np.sqrt((len(m) + 1 - m) * m * (m - 1))[1:]
    return np.vstack((by_query / np.sqrt(m), contrasts))


@dataclass(frozen=True)
class Products:
    """The sums of `window_products` over each document's windows."""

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

    `conditions[c][s]` lists the products of condition `c` at seed `s`: one, or one per permutation.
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
        return {int(k) + 1: self._curves[0, :, :, k].T for k in np.flatnonzero(self.supported)}

    def depth(self, factors: Sequence[float] = (1,)) -> Estimate:
        """The sum of the conditions' depths times `factors`."""
        estimate = self.resampling.estimate(np.tensordot(factors, self._curves[..., :DEPTH_RANGE].mean(axis=-1), 1).T)
        return estimate if self.supported[:DEPTH_RANGE].all() else estimate.blank()
