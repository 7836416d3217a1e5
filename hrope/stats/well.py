"""The well: a parabola through U(1..K), its depth U*, and comparisons between conditions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hrope.stats.curves import Cells, Estimator, Exact, Linear
from hrope.stats.intervals import Estimate, Sampling, divide

Status = Literal["ok", "no_well", "unsupported"]
Depth = Literal["u_star", "u_min"]
FEWEST_DISPLACEMENTS = 3  # that a parabola needs
MIN_DOCUMENTS = 10  # that a cell needs, by default
SMALL_DEPTH = 0.02
MOST_DRAWS_WITHOUT_WELL = 0.05
_ROUNDING = 1e-5  # sums are stored in float32; a curve this flat is zero


def default_range(top_frequency: float) -> int:
    """K, the last displacement in the fit. Beyond it the top frequency has nearly made one turn, and U oscillates."""
    return max(FEWEST_DISPLACEMENTS, math.floor(5 / top_frequency))


@dataclass(frozen=True)
class WellRules:
    min_pairs: int
    min_documents: int = MIN_DOCUMENTS
    fit_range: int = 5
    estimator: Literal["exact", "linear"] = "exact"


@dataclass(frozen=True)
class Parabolas:
    coefficients: np.ndarray  # [..., 3], lowest power first; NaN where too few displacements are left
    first: int
    last: int

    @property
    def vertex(self) -> np.ndarray:
        return divide(-self.coefficients[..., 1], 2 * self.coefficients[..., 2])

    @property
    def is_well(self) -> np.ndarray:
        return (self.coefficients[..., 2] > 0) & (self.vertex >= self.first) & (self.vertex <= self.last)

    @property
    def location(self) -> np.ndarray:
        """The displacement at which the parabola is lowest in the range: a well's vertex, else the lower end."""
        lower_end = np.where(self.at(self.first) <= self.at(self.last), self.first, self.last)
        return np.where(self.is_well, self.vertex, lower_end)

    def at(self, k: np.ndarray | int) -> np.ndarray:
        return self.coefficients[..., 0] + self.coefficients[..., 1] * k + self.coefficients[..., 2] * k**2


def fit_parabolas(k: np.ndarray, curves: np.ndarray, pairs: np.ndarray) -> Parabolas:
    """Weighted least squares. curves and pairs: [..., len(k)]"""
    design = np.vander(k.astype(np.float64), 3, increasing=True)
    weights = divide(pairs, pairs.sum(axis=-1, keepdims=True), 0)
    solvable = np.count_nonzero(weights, axis=-1) >= FEWEST_DISPLACEMENTS
    normal = np.tensordot(weights, design[:, :, None] * design[:, None, :], axes=1)
    normal[~solvable] = np.eye(3)
    coefficients = np.linalg.solve(normal, ((weights * np.nan_to_num(curves)) @ design)[..., None])[..., 0]
    coefficients[~solvable] = np.nan
    return Parabolas(coefficients, int(k[0]), int(k[-1]))


class Wells:
    """The wells of some conditions, on the cells, weights, range and documents that they all share.

    `conditions[c][s]` lists the cells of condition `c` at seed `s`: one, or one per permutation.
    Curves reach to `reach`; the fit uses `rules.fit_range`.
    """

    def __init__(
        self,
        conditions: Sequence[Sequence[Sequence[Cells]]],
        rules: WellRules,
        sampling: Sampling,
        reach: int = 0,
    ) -> None:
        kind = Exact if rules.estimator == "exact" else Linear
        reach = max(reach, rules.fit_range)
        estimators: list[Estimator] = [
            kind([cells for repeats in arms for cells in repeats], rules.min_pairs, rules.min_documents, reach)
            for arms in zip(*conditions, strict=True)
        ]
        self.supported = np.all([estimator.supported for estimator in estimators], axis=0)
        self.fitted = np.flatnonzero(self.supported[: rules.fit_range])
        used = np.flatnonzero(self.supported) if reach > rules.fit_range else self.fitted
        contributes = np.any([estimator.contributes[:, used].any(axis=1) for estimator in estimators], axis=0)
        self.resampling = sampling.resample(contributes)
        curves, pairs = zip(*(estimator.curves(self.resampling.weights) for estimator in estimators), strict=True)
        edges = np.cumsum([len(seeds[0]) for seeds in conditions])[:-1]
        # Per condition: [repeats, replicates, seeds, reach]
        self._curves = np.split(np.stack(curves, axis=2), edges)
        self._fits = None
        if len(self.fitted) >= FEWEST_DISPLACEMENTS:
            weights = np.stack(pairs, axis=1)[..., self.fitted]
            self._fits = [
                fit_parabolas(self.fitted + 1, c[..., self.fitted], np.broadcast_to(weights, (len(c), *weights.shape)))
                for c in self._curves
            ]

    def curve_replicates(self, condition: int = 0) -> dict[int, np.ndarray]:
        mean = self._curves[condition].mean(axis=0)
        return {int(k) + 1: mean[..., k] for k in np.flatnonzero(self.supported)}

    def curve(self, condition: int = 0) -> dict[int, Estimate]:
        return {k: self.resampling.estimate(replicates) for k, replicates in self.curve_replicates(condition).items()}

    def replicates(self, condition: int, depth: Depth) -> np.ndarray:
        """A condition's depth [replicates, seeds]. A replicate without a well counts at its parabola's minimum."""
        lowest = np.fmin.reduce(self._curves[condition][..., self.fitted], axis=-1, initial=np.nan)
        if depth == "u_star" and self._fits is not None:
            fit = self._fits[condition]
            at_minimum = fit.at(fit.location)
            lowest = np.where(np.isnan(at_minimum), lowest, at_minimum)
        return lowest.mean(axis=0)

    def _mean_fit(self, condition: int) -> Parabolas:
        assert self._fits is not None
        fit = self._fits[condition]
        return Parabolas(fit.coefficients.mean(axis=(0, 2)), fit.first, fit.last)

    def status(self, condition: int = 0) -> Status:
        if self._fits is None:
            return "unsupported"
        depth = self.resampling.estimate(self.replicates(condition, "u_star"))
        if not math.isfinite(depth.high):
            return "unsupported"
        return "ok" if self._mean_fit(condition).is_well[0] and depth.high < -_ROUNDING else "no_well"

    def contrast(
        self, factors: Sequence[float], depth: Depth, has_wells: bool | None = None
    ) -> tuple[Estimate, Status]:
        """The sum of the conditions' depths times `factors`. For U*, every condition must have a well.

        `has_wells` says whether they do, where each one's own fit has settled that already.
        """
        terms = [factor * self.replicates(condition, depth) for condition, factor in enumerate(factors)]
        estimate = self.resampling.estimate(np.sum(terms, axis=0))
        statuses = {self.status(c) for c, factor in enumerate(factors) if factor and depth == "u_star"}
        if "unsupported" in statuses or not len(self.fitted):
            return estimate.blank(), "unsupported"
        if has_wells is None or depth != "u_star":
            has_wells = "no_well" not in statuses
        return (estimate, "ok") if has_wells else (estimate.blank(), "no_well")

    def draws_without_well(self, condition: int = 0) -> float:
        """The share of bootstrap draws (without any: of jackknife samples) whose parabola has no well."""
        if self._fits is None:
            return math.nan
        is_well = self._mean_fit(condition).is_well
        draws = is_well[1 + self.resampling.n_units :]
        return float(1 - (draws if len(draws) else is_well).mean())

    def location(self, condition: int = 0) -> Estimate:
        if self._fits is None or self.status(condition) != "ok":
            return self.resampling.estimate(self.replicates(condition, "u_min")).blank()
        estimate = self.resampling.estimate(self._fits[condition].location.mean(axis=0))
        is_stable = not self.draws_without_well(condition) > MOST_DRAWS_WITHOUT_WELL
        return estimate if is_stable else estimate.blank(estimate.value)
