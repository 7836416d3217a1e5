"""The published well: the curve U(k), a parabola through U(1) to U(K), and the parabola's depth U*.

U(k) is the change of log attention at a displacement of k boundaries. It comes from each document's sums and counts
by cell, where a cell is one token distance at one displacement. An arm is one set of such cells: a model, its
control, or one permutation of a shuffled text. docs/method.md has the definitions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hrope.stats.intervals import SIGNS, Estimate, Resampling, Sampling, divide

Status = Literal["ok", "no_well", "unsupported"]
Depth = Literal["u_star", "u_min"]  # the parabola's minimum, or the lowest measured point
FEWEST_DISPLACEMENTS = 3  # that a parabola needs
MIN_DOCUMENTS = 10  # that a cell needs, by default
SMALL_DEPTH = 0.02
_MOST_DRAWS_WITHOUT_WELL = 0.05
_ROUNDING = 1e-5  # sums are stored in float32, so a curve this flat is zero
_SMALLEST_RISE = 0.2  # as a share of the depth, for a curve to count as coming back


def default_range(top_frequency: float) -> int:
    """K, the last displacement in the fit. Beyond K the top frequency has nearly made one turn, and U oscillates."""
    return max(FEWEST_DISPLACEMENTS, math.floor(5 / top_frequency))


@dataclass(frozen=True)
class WellRules:
    """The thresholds of a fit. `analysis.well` explains each setting."""

    min_pairs: int
    min_documents: int = MIN_DOCUMENTS
    fit_range: int = 5
    estimator: Literal["exact", "linear"] = "exact"


class Cells(NamedTuple):
    """Sums and counts as [documents, distance, displacement]. The last column gathers all other displacements."""

    sums: np.ndarray
    counts: np.ndarray


def supported_cells(pairs: np.ndarray, documents: np.ndarray, min_pairs: int, min_documents: int) -> np.ndarray:
    """Where displacements 1, 2, ... can be compared with displacement 0: both need enough pairs and documents.

    The counts are [distance, displacement from 0], and the result is [distance, displacement from 1].
    """
    enough = (pairs >= min_pairs) & (documents >= min_documents)
    return enough[:, 1:] & enough[:, :1]


def _shared_pairs(counts: list[np.ndarray]) -> np.ndarray:
    """The weight of a cell that several arms share: the harmonic mean of their counts, or 0 if any arm has none."""
    if len(counts) == 1:
        return counts[0]
    with np.errstate(divide="ignore"):
        return np.divide(len(counts), sum(1 / count for count in counts))


class _Exact:
    """U(1) to U(reach) for the arms of one seed, by comparing with displacement 0 at exactly the same distance.

    The full sample decides which cells are used. `supported` [reach] marks the displacements that have any, and
    `contributes` [documents, reach] the documents with pairs there.
    """

    def __init__(self, arms: list[Cells], rules: WellRules, reach: int) -> None:
        self.arms = arms
        usable = [
            supported_cells(counts.sum(axis=0), np.count_nonzero(counts, axis=0), rules.min_pairs, rules.min_documents)
            for _, counts in arms
        ]
        self.distance, column = np.nonzero(np.all(usable, axis=0)[:, :reach])
        self.displacement = column + 1
        self.to_curve = np.eye(reach)[column]  # [cells, reach]
        self.supported = self.to_curve.any(axis=0)
        pairs = [counts[:, self.distance, self.displacement] + counts[:, self.distance, 0] for _, counts in arms]
        self.contributes = np.any(pairs, axis=0) @ self.to_curve > 0

    def curves(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """U [arms, replicates, reach], which is NaN where a replicate has no pairs; and pairs [replicates, reach]."""
        distances, of_cell = np.unique(self.distance, return_inverse=True)
        differences = []
        cell_pairs = []
        for sums, counts in self.arms:
            pairs = weights @ counts[:, self.distance, self.displacement]
            base_pairs = weights @ counts[:, distances, 0]
            difference = divide(weights @ sums[:, self.distance, self.displacement], pairs, 0)
            difference -= divide(weights @ sums[:, distances, 0], base_pairs, 0)[:, of_cell]
            if not base_pairs.all():
                pairs *= (base_pairs > 0)[:, of_cell]  # a cell has no weight where the replicate empties its base
            differences.append(difference)
            cell_pairs.append(pairs)
        weight = _shared_pairs(cell_pairs)
        total = weight @ self.to_curve
        return np.stack([divide((difference * weight) @ self.to_curve, total) for difference in differences]), total


class _Linear:
    """As `_Exact`, but U is the mean residual from one straight line of log attention `a` against distance `d`."""

    def __init__(self, arms: list[Cells], rules: WellRules, reach: int) -> None:
        self.arms = arms
        self.columns = slice(1, reach + 1)
        pairs = np.array([counts.sum(axis=1) for _, counts in arms])  # [arms, documents, displacement]
        enough = (pairs.sum(axis=1) >= rules.min_pairs) & (np.count_nonzero(pairs, axis=1) >= rules.min_documents)
        self.supported = enough[:, self.columns].all(axis=0)
        self.contributes = np.outer(pairs.any(axis=(0, 2)), self.supported)

    def curves(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curves = []
        curve_pairs = []
        for sums, counts in self.arms:
            d = np.arange(counts.shape[1], dtype=float)
            n, sum_d, sum_dd = (weights @ (d**power @ counts) for power in range(3))
            sum_a, sum_ad = (weights @ (d**power @ sums) for power in range(2))
            total, *moments = (by_k.sum(axis=1, keepdims=True) for by_k in (n, sum_d, sum_dd, sum_a, sum_ad))
            mean_d, mean_dd, mean_a, mean_ad = (divide(moment, total) for moment in moments)
            slope = divide(mean_ad - mean_a * mean_d, mean_dd - mean_d**2)
            residuals = sum_a - n * mean_a - slope * (sum_d - n * mean_d)
            pairs = n[:, self.columns] * self.supported
            curves.append(divide(residuals[:, self.columns], pairs))
            curve_pairs.append(pairs)
        return np.stack(curves), _shared_pairs(curve_pairs)


class Parabolas:
    """Parabolas over the displacements `k`. Their `coefficients` [..., 3] have the lowest power first."""

    def __init__(self, coefficients: np.ndarray, k: np.ndarray) -> None:
        self.coefficients = coefficients
        constant, slope, curvature = np.moveaxis(coefficients, -1, 0)

        def height(displacement: np.ndarray | int) -> np.ndarray:
            return constant + slope * displacement + curvature * displacement**2

        first = min(k, default=0)
        last = max(k, default=0)
        vertex = divide(-slope, 2 * curvature)
        self.is_well = (curvature > 0) & (vertex >= first) & (vertex <= last)
        # The lowest point in the range is a well's vertex, or else the lower end.
        self.location = np.where(self.is_well, vertex, np.where(height(first) <= height(last), first, last))
        self.minimum = height(self.location)


def fit_parabolas(k: np.ndarray, curves: np.ndarray, pairs: np.ndarray) -> Parabolas:
    """Fit curves [..., len(k)] by least squares, weighted by pairs. Too few displacements give NaN."""
    design = np.vander(k.astype(float), 3, increasing=True)
    weights = divide(pairs, pairs.sum(axis=-1, keepdims=True), 0)
    unsolvable = np.count_nonzero(weights, axis=-1) < FEWEST_DISPLACEMENTS
    normal = np.tensordot(weights, design[:, :, None] * design[:, None, :], axes=1)
    normal[unsolvable] = np.eye(3)
    coefficients = np.linalg.solve(normal, ((weights * np.nan_to_num(curves)) @ design)[..., None])[..., 0]
    coefficients[unsolvable] = np.nan
    return Parabolas(coefficients, k)


class Wells:
    """The wells of some conditions, on the cells, weights, range and documents that the conditions all share.

    `conditions[c][s]` lists the cells of condition `c` at seed `s`: one set, or one for each permutation. The curves
    go as far as `reach`, and the fit as far as `rules.fit_range`. A method without a `condition` is about the first.
    """

    def __init__(
        self, conditions: Sequence[Sequence[Sequence[Cells]]], rules: WellRules, sampling: Sampling, reach: int = 0
    ) -> None:
        kind = _Exact if rules.estimator == "exact" else _Linear
        estimators = [
            kind([cells for repeats in of_seed for cells in repeats], rules, max(reach, rules.fit_range))
            for of_seed in zip(*conditions, strict=True)
        ]
        self.supported = np.flatnonzero(np.all([estimator.supported for estimator in estimators], axis=0))
        self.fitted = self.supported[self.supported < rules.fit_range]  # both hold indices, which are k - 1
        contributes = [estimator.contributes[:, self.supported] for estimator in estimators]
        self.resampling = sampling.resample(np.hstack(contributes).sum(axis=1) > 0)
        curves, pairs = zip(*(estimator.curves(self.resampling.weights) for estimator in estimators), strict=True)
        edges = np.cumsum([len(seeds[0]) for seeds in conditions])[:-1]
        self._curves = np.split(np.stack(curves, axis=2), edges)  # per condition: [repeats, replicates, seeds, reach]
        weights = np.stack(pairs, axis=1)[..., self.fitted]
        self._fits = [
            fit_parabolas(self.fitted + 1, own[..., self.fitted], np.broadcast_to(weights, (len(own), *weights.shape)))
            for own in self._curves
        ]

    def curve_replicates(self) -> dict[int, np.ndarray]:
        """U [replicates, seeds] by displacement."""
        mean = self._curves[0].mean(axis=0)
        return {int(index) + 1: mean[..., index] for index in self.supported}

    def curve(self) -> dict[int, Estimate]:
        return {k: self.resampling.estimate(replicates) for k, replicates in self.curve_replicates().items()}

    def replicates(self, condition: int, depth: Depth) -> np.ndarray:
        """A condition's depth [replicates, seeds]. A replicate without a well counts at its parabola's minimum."""
        lowest = np.fmin.reduce(self._curves[condition][..., self.fitted], axis=-1, initial=np.nan)
        if depth == "u_star":
            minimum = self._fits[condition].minimum
            lowest = np.where(np.isnan(minimum), lowest, minimum)
        return lowest.mean(axis=0)

    def _has_well(self, condition: int) -> np.ndarray:
        """For each replicate, whether the mean parabola of the seeds and repeats has a well."""
        return Parabolas(self._fits[condition].coefficients.mean(axis=(0, 2)), self.fitted + 1).is_well

    def status(self, condition: int = 0) -> Status:
        high = self.resampling.estimate(self.replicates(condition, "u_star")).high
        if len(self.fitted) < FEWEST_DISPLACEMENTS or not math.isfinite(high):
            return "unsupported"
        return "ok" if self._has_well(condition)[0] and high < -_ROUNDING else "no_well"

    def contrast(self, depth: Depth, has_wells: bool | None = None) -> tuple[Estimate, Status]:
        """The sum of the conditions' depths, with their `SIGNS`. For U*, every condition must have a well.

        `has_wells` gives that answer, where each condition's own fit has settled it already.
        """
        conditions = range(len(self._fits))
        terms = [SIGNS[condition] * self.replicates(condition, depth) for condition in conditions]
        estimate = self.resampling.estimate(np.sum(terms, axis=0))
        statuses = set(map(self.status, conditions)) if depth == "u_star" else set()
        if "unsupported" in statuses or not len(self.fitted):
            return estimate.blank(), "unsupported"
        if has_wells is None or depth != "u_star":
            has_wells = "no_well" not in statuses
        return (estimate, "ok") if has_wells else (estimate.blank(), "no_well")

    def draws_without_well(self) -> float:
        """The share of the bootstrap's draws whose parabola has no well; without any draws, of the jackknife's."""
        has_well = self._has_well(0)
        draws = has_well[1 + len(self.resampling.units) :]
        return 1 - (draws if len(draws) else has_well).mean()

    def location(self) -> Estimate:
        """The displacement of the well's vertex. It has no interval if too many draws have no well."""
        estimate = self.resampling.estimate(self._fits[0].location.mean(axis=0))
        if self.status() != "ok":
            return estimate.blank()
        return estimate.blank(estimate.value) if self.draws_without_well() > _MOST_DRAWS_WITHOUT_WELL else estimate


class Dip(NamedTuple):
    """The shape of a curve that falls. A parabola also fits a step that levels off, so the points decide."""

    bottom: int  # the displacement of the lowest point
    comes_back: bool  # whether a later point is significantly higher


def find_dip(curve: Mapping[int, np.ndarray], resampling: Resampling, near: int) -> Dip | None:
    """The dip of a curve of replicates by displacement, if its bottom is significantly below zero.

    The bottom is the lowest point up to `near`, or further out if the curve still falls there.
    """
    mean = {k: replicates[0].mean() for k, replicates in curve.items()}
    bottom = min((k for k in mean if k <= near), key=mean.__getitem__, default=None)
    if bottom is None:
        return None
    while mean.get(bottom + 1, np.inf) < mean[bottom]:
        bottom += 1
    if not resampling.estimate(curve[bottom]).high < 0:
        return None
    rises = (resampling.estimate(curve[k] - curve[bottom]) for k in curve if k > bottom)
    return Dip(bottom, any(rise.low > 0 and rise.value > -_SMALLEST_RISE * mean[bottom] for rise in rises))
