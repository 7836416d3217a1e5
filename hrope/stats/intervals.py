"""Intervals and p-values over documents and training seeds.

A statistic is evaluated once for each row of a weight matrix over the documents: the full sample, then each unit
left out (the jackknife), then the bootstrap's draws. The results, [replicates, seeds], are its replicates. A unit is
what is resampled: a document, or all the documents of one source.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from hrope.core.seeds import derive_rng

LEVEL = 0.95
ALPHA = 1 - LEVEL
# The signs in a contrast of one, two or four conditions: a value, a difference, or a difference of two differences.
SIGNS = (1, -1, -1, 1)
_POWER = 0.8
_ENOUGH_SOURCES = 10
_ROUNDING = 1e-12  # relative to the terms of a sum
_SMALLEST_P = 1e-100
_FEWEST_SEEDS_ON_A_TASK = 5
_GROWTH_FACTORS = np.geomspace(1, 1000, 700)  # by which `shortfall` tries to enlarge a study
_RATIOS = np.concatenate(([0, 1], np.geomspace(1e-2, 1e3, 1200)))  # the grid of `range_ratio`

Replicated = tuple["Resampling", np.ndarray]  # a sample of documents, and a statistic's replicates on that sample


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, and the sample that the value rests on."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    boot_low: float = math.nan  # the bootstrap's interval, which covers the documents only
    boot_high: float = math.nan
    n_documents: int = 0
    n_seeds: int = 0
    n_units: int = 0
    document_variance: float = math.nan  # of the mean over the seeds
    seed_variance: float = math.nan  # of one seed's value
    p: float = math.nan  # two-sided, against zero; for a ratio, against one
    jackknife: Replicated | None = field(default=None, compare=False, repr=False)  # kept for `difference`

    @property
    def significant(self) -> bool:
        """Whether the interval excludes zero. A verdict also corrects for the number of tests."""
        return self.low > 0 or self.high < 0

    def blank(self, value: float = math.nan) -> "Estimate":
        """An estimate of the same sample size, with the given value and no interval."""
        return Estimate(value, n_documents=self.n_documents, n_seeds=self.n_seeds)

    def margin(self, alpha: float) -> float:
        """Half the width of Banerjee's interval, which misses the truth with a chance of at most `alpha`.

        Each variance gets the t quantile of its own degrees of freedom, so seeds that agree by luck gain none.
        """
        t_documents, t_seeds = stdtrit([max(self.n_units - 1, 1), max(self.n_seeds - 1, 1)], alpha / 2)
        return math.sqrt(t_documents**2 * self.document_variance + t_seeds**2 * self.seed_variance / self.n_seeds)

    def with_interval(self) -> "Estimate":
        """Fill in the interval and p from the variances. The p is the `alpha` at which the interval reaches zero."""

        def overlap(log_alpha: float) -> float:
            return self.margin(math.exp(log_alpha)) - abs(self.value)

        if math.isnan(overlap(0)):
            p = math.nan
        elif overlap(0) >= 0:
            p = 1.0
        elif overlap(math.log(_SMALLEST_P)) <= 0:
            p = _SMALLEST_P
        else:
            p = math.exp(brentq(overlap, math.log(_SMALLEST_P), 0))
        margin = self.margin(ALPHA)
        return replace(self, low=self.value - margin, high=self.value + margin, p=p)

    def p_beyond(self, margin: float) -> float:
        """The p of the hypothesis that the truth lies `margin` or more from zero, by two one-sided tests."""
        if not abs(self.value) < margin:
            return 1.0
        return replace(self, value=margin - abs(self.value)).with_interval().p / 2


# Resampling the documents


def resampling_units(sources: list[str]) -> tuple[np.ndarray, bool]:
    """The unit of each document, and whether the intervals are optimistic.

    The unit is the document's source. Where the sources are too few, it is the document itself, which is optimistic.
    """
    distinct, units = np.unique(sources, return_inverse=True)
    optimistic = len(distinct) < min(_ENOUGH_SOURCES, len(sources))
    return np.arange(len(sources)) if optimistic else units, optimistic


@dataclass(frozen=True)
class Sampling:
    """How the documents of one corpus are resampled."""

    units: np.ndarray  # [documents]: the index of each document's unit
    draws: int = 2000  # of the bootstrap
    seed: int = 0

    def resample(self, contributes: np.ndarray) -> "Resampling":
        """The weights for a statistic to which only the marked documents contribute."""
        units, unit_of_document = np.unique(self.units[contributes], return_inverse=True)
        n = len(units)
        weights = np.zeros((1 + n + self.draws, len(self.units)))
        if n:
            draws = derive_rng(self.seed, "bootstrap").multinomial(n, np.full(n, 1 / n), self.draws)
            weights[:, contributes] = np.vstack((np.ones(n), 1 - np.eye(n), draws))[:, unit_of_document]
        return Resampling(weights, (self.seed, len(self.units)), contributes, units)


@dataclass(frozen=True)
class Resampling:
    """The weight of each document in each replicate."""

    weights: np.ndarray  # [replicates, documents]
    population: tuple[int, int]  # equal for resamplings of the same documents
    contributes: np.ndarray  # [documents]
    units: np.ndarray  # in the order in which the jackknife leaves them out

    def estimate(self, replicates: np.ndarray) -> Estimate:
        """The estimate of a statistic, from its replicates [replicates, seeds]."""
        without_weights = replace(self, weights=np.empty(0))  # the weights are too large to keep with every estimate
        jackknife = without_weights, replicates[: 1 + len(self.units)]
        return replace(estimate_sum([(self, replicates)]), jackknife=jackknife)


# Estimates


def divide(top: np.ndarray, bottom: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    """`top / bottom`, or `otherwise` where the bottom is zero."""
    shape = np.broadcast(top, bottom).shape
    return np.divide(top, bottom, out=np.full(shape, otherwise, float), where=bottom != 0)


def _net_sum(terms: list[np.ndarray]) -> np.ndarray:
    """Add up terms that may cancel. What rounding leaves of a tie becomes zero, or it would pass for a finding."""
    total = np.sum(terms, axis=0)
    return np.where(np.abs(total) < _ROUNDING * np.abs(terms).sum(axis=0), 0, total)


def estimate_sum(parts: list[Replicated]) -> Estimate:
    """The sum of statistics of separate samples of documents, such as corpora, on the same seeds."""
    per_seed = _net_sum([replicates[0] for _, replicates in parts])
    estimate = Estimate(
        float(per_seed.mean()),
        n_documents=sum(int(sample.contributes.sum()) for sample, _ in parts),
        n_seeds=len(per_seed),
        n_units=min(len(sample.units) for sample, _ in parts),
    )
    if estimate.n_units < 2 or not math.isfinite(estimate.value):
        return estimate

    document_variance = 0.0
    draws = []
    for sample, replicates in parts:
        n = len(sample.units)
        # A jackknife variance is (n - 1) / n times the sum of squares, which is (n - 1) times np.var.
        document_variance += (n - 1) * replicates[1 : 1 + n].mean(axis=1).var()
        draws.append(replicates[1 + n :].mean(axis=1))
    totals = np.sum(draws, axis=0)
    totals = totals[np.isfinite(totals)]
    if len(totals):
        boot_low, boot_high = np.quantile(totals, [ALPHA / 2, (1 + LEVEL) / 2])
        estimate = replace(estimate, boot_low=boot_low, boot_high=boot_high)
    seed_variance = per_seed.var(ddof=1) if len(per_seed) > 1 else 0.0
    return replace(estimate, document_variance=document_variance, seed_variance=seed_variance).with_interval()


class Term(NamedTuple):
    """A mean over documents: `factor` times the total of `sums` over the total of `counts`, both [documents]."""

    sums: np.ndarray
    counts: np.ndarray
    factor: float = 1.0

    def __neg__(self) -> "Term":
        return self._replace(factor=-self.factor)


def estimate_terms(per_seed: list[list[Term]], sampling: Sampling) -> Estimate:
    """The sum of each seed's terms. All terms see the same resampled documents, so differences are paired."""
    resampling = sampling.resample(np.any([term.counts > 0 for terms in per_seed for term in terms], axis=0))
    weights = resampling.weights
    replicates = [
        _net_sum([term.factor * divide(weights @ term.sums, weights @ term.counts) for term in terms])
        for terms in per_seed
    ]
    return resampling.estimate(np.stack(replicates, axis=1))


def across_seeds(values: list[float]) -> Estimate:
    """The mean of a number that depends on the seed alone, with Student's interval."""
    variance = float(np.var(values, ddof=1)) if len(values) > 1 else math.nan
    estimate = Estimate(float(np.mean(values)), n_seeds=len(values), document_variance=0, seed_variance=variance)
    return estimate.with_interval()


def difference(a: Estimate, b: Estimate, seeds_of_a: list[bool], seeds_of_b: list[bool]) -> Estimate:
    """`a` less `b`, paired by the marked seeds, and by document if both come from the same documents."""
    return _weighted_sum([1, -1], [a, b], [seeds_of_a, seeds_of_b])


def slope(x: np.ndarray, estimates: list[Estimate], seeds: list[list[bool]]) -> Estimate:
    """The least-squares slope of some estimates against `x`, paired as a `difference` is."""
    centred = x - x.mean()
    return _weighted_sum(centred / (centred @ centred), estimates, seeds)


def _weighted_sum(weights: Iterable[float], estimates: list[Estimate], seeds: list[list[bool]]) -> Estimate:
    by_population: dict[tuple[int, int], list[Replicated]] = {}
    for weight, estimate, marked in zip(weights, estimates, seeds, strict=True):
        if not estimate.jackknife:
            return Estimate()
        sample, replicates = estimate.jackknife
        by_population.setdefault(sample.population, []).append((sample, weight * replicates[:, marked]))
    return estimate_sum(list(map(_paired_sum, by_population.values())))


def _paired_sum(parts: list[Replicated]) -> Replicated:
    """Add up the jackknives of statistics of the same documents, to which different documents may contribute."""
    units = np.unique(np.concatenate([sample.units for sample, _ in parts]))
    aligned = []
    for sample, replicates in parts:
        padded = np.tile(replicates[0], (1 + len(units), 1))  # leaving out a unit that a side lacks changes nothing
        padded[1 + np.searchsorted(units, sample.units)] = replicates[1:]
        aligned.append(padded)
    contributes = np.any([sample.contributes for sample, _ in parts], axis=0)
    return replace(sample, contributes=contributes, units=units), _net_sum(aligned)


def as_share(estimate: Estimate, is_difference: bool) -> Estimate:
    """Cut the interval of a share, or of a difference of two shares, to the values that are possible.

    Where every unit is right, or every unit wrong, their spread is zero. The binomial bound then gives the open end.
    """
    if estimate.value in (0, 1) and not is_difference:
        bound = (ALPHA / 2) ** (1 / max(1, estimate.n_units))
        return replace(estimate, low=bound * estimate.value, high=1 - bound * (1 - estimate.value))
    return replace(estimate, low=max(estimate.low, -1.0 if is_difference else 0.0), high=min(estimate.high, 1.0))


def _as_range(per_corpus: list[np.ndarray]) -> list[np.ndarray]:
    """Each corpus's share in the range: its replicates if it is highest, their negative if lowest, or else zero."""
    order = np.argsort([replicates[0].mean() for replicates in per_corpus], kind="stable")
    return [replicates * (int(i == order[-1]) - int(i == order[0])) for i, replicates in enumerate(per_corpus)]


def value_range(samples: list[Resampling], per_corpus: list[np.ndarray]) -> Estimate:
    """A statistic's highest value among the corpora, less its lowest."""
    return estimate_sum(list(zip(samples, _as_range(per_corpus), strict=True)))


def range_ratio(samples: list[Resampling], tops: list[np.ndarray], bottoms: list[np.ndarray]) -> Estimate:
    """The ratio of two ranges, with Fieller's interval: the ratios r at which `top - r * bottom` is not significant.

    Where the bottom range could be zero, no ratio is too large, and the upper end is infinite.
    """
    top = value_range(samples, tops)
    bottom = value_range(samples, bottoms)
    if not bottom.value > 0:
        return top.blank()
    parts = list(zip(samples, _as_range(tops), _as_range(bottoms), strict=True))

    def remainder(ratio: float) -> Estimate:
        return estimate_sum([(sample, of_top - ratio * of_bottom) for sample, of_top, of_bottom in parts])

    value = top.value / bottom.value
    plausible = [value, *(ratio for ratio in _RATIOS if not remainder(ratio).significant)]
    low = min(plausible)
    high = max(plausible) if bottom.significant else math.inf
    p = remainder(1).p
    if low <= 1 <= high and p < ALPHA:  # there are plausible ratios on both sides of one
        p = 1.0
    return replace(top.blank(value), low=low, high=high, p=p)


# Tests and power


def p_on_a_task(p: float, seeds: int) -> float:
    """Make a p valid where a run either finds the solution or does not.

    The t distribution understates the tails of such seeds, by up to a half. And of two equal models, one solves the
    task at every seed and the other at none with a chance of up to `2 / 4 ** seeds`, however steady that looks.
    """
    return min(1.0, max(2 * p, 2 * 0.25**seeds))


def p_beyond_on_a_task(p: float, seeds: int) -> float:
    """The same for a test of equivalence, which on a task is about most seeds, and not about rare failures.

    Two models that differ at half of all seeds agree at all of these with a chance of `1 / 2 ** seeds`.
    """
    return min(1.0, max(2 * p, 0.5**seeds))


def seeds_for_a_task(tests: int) -> int:
    """The fewest seeds that give a valid verdict on a task, in a family of that many tests."""
    return next(seeds for seeds in count(_FEWEST_SEEDS_ON_A_TASK) if tests * p_on_a_task(0, seeds) < ALPHA)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's correction of a family of p-values. The chance of any false positive is then at most their level."""
    order = np.argsort(p)
    corrected = np.empty(len(p))
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return corrected


class Shortfall(NamedTuple):
    """The further documents and seeds that, taken together, would detect an effect."""

    limited_by: str  # "seeds" or "documents", whichever add more variance
    more_documents: float
    more_seeds: float


def shortfall(estimate: Estimate, size: float) -> Shortfall:
    """What would detect an effect of `size` with 80% power: more of what limits the study, or else more of both."""
    by_seeds = estimate.seed_variance / estimate.n_seeds > estimate.document_variance
    limited_by = "seeds" if by_seeds else "documents"
    growths = [(1, factor) if by_seeds else (factor, 1) for factor in _GROWTH_FACTORS]
    growths += [(factor, factor) for factor in _GROWTH_FACTORS]
    for of_documents, of_seeds in growths:
        units = round(estimate.n_units * of_documents)
        seeds = round(estimate.n_seeds * of_seeds)
        variance = estimate.document_variance * estimate.n_units / units
        larger = replace(estimate, n_units=units, n_seeds=seeds, document_variance=variance)
        if larger.margin(ALPHA) + larger.margin(2 * (1 - _POWER)) <= size:
            more_documents = round(estimate.n_documents * (units / estimate.n_units - 1))
            return Shortfall(limited_by, more_documents, seeds - estimate.n_seeds)
    return Shortfall(limited_by, math.nan, math.nan)
