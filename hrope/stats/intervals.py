"""Intervals over documents and training seeds.

A statistic is evaluated once per row of a weight matrix over documents: the full sample, each
unit left out, then the bootstrap draws. The results, per seed, are its replicates.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from hrope.core.seeds import derive_rng

LEVEL = 0.95
_POWER = 0.8
_ENOUGH_SOURCES = 10
_ROUNDING = 1e-12  # relative to the terms of a sum
_SMALLEST_P = 1e-100
_FEWEST_SEEDS_THAT_SPLIT = 5
_MOST_GROWTH = 1000
_RATIOS = np.concatenate(([0, 1], np.geomspace(1e-2, 1e3, 1200)))


class Sampled(NamedTuple):
    """The documents that an estimate rests on."""

    population: tuple[int, int]  # equal for estimates whose documents are drawn from the same ones
    contributes: np.ndarray  # [documents]
    units: np.ndarray  # those that the jackknife leaves out, in its order


@dataclass(frozen=True)
class Estimate:
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    boot_low: float = math.nan
    boot_high: float = math.nan
    n_documents: int = 0
    n_seeds: int = 0
    n_units: int = 0
    document_variance: float = math.nan  # of the mean over seeds
    seed_variance: float = math.nan  # of one seed's estimate
    p: float = math.nan  # two-sided, against zero (a ratio's: against one), at which the interval would just reach it
    # Its replicates without the bootstrap's, so that it can be paired with another estimate later.
    jackknife: tuple[Sampled, np.ndarray] | None = field(default=None, compare=False, repr=False)

    @property
    def significant(self) -> bool:
        """Whether the interval excludes zero."""
        return self.low > 0 or self.high < 0

    def blank(self, value: float = math.nan) -> "Estimate":
        """The same sample, with this value and no interval."""
        return Estimate(value, n_documents=self.n_documents, n_seeds=self.n_seeds)


def resampling_units(sources: list[str]) -> tuple[np.ndarray, bool]:
    """The unit of each document, which is its source; or itself where sources are few, which is then optimistic."""
    distinct, units = np.unique(sources, return_inverse=True)
    optimistic = len(distinct) < min(_ENOUGH_SOURCES, len(sources))
    return np.arange(len(sources)) if optimistic else units, optimistic


@dataclass(frozen=True)
class Sampling:
    """How documents are resampled. `units` gives each the index of the unit that is drawn: itself, or its source."""

    units: np.ndarray
    draws: int = 2000
    seed: int = 0

    def resample(self, contributes: np.ndarray) -> "Resampling":
        units, unit = np.unique(self.units[contributes], return_inverse=True)
        n = int(unit.max(initial=-1)) + 1
        rng = derive_rng(self.seed, "bootstrap")
        draws = rng.multinomial(n, np.full(n, 1 / n), self.draws) if n else np.zeros((self.draws, 0))
        weights = np.zeros((1 + n + self.draws, len(self.units)))
        weights[:, contributes] = np.vstack((np.ones(n), 1 - np.eye(n), draws))[:, unit]
        return Resampling(weights, Sampled((self.seed, len(self.units)), contributes, units))


@dataclass(frozen=True)
class Resampling:
    weights: np.ndarray  # [replicates, documents]
    sampled: Sampled

    @property
    def n_units(self) -> int:
        return len(self.sampled.units)

    @property
    def n_documents(self) -> int:
        return int(self.sampled.contributes.sum())

    def estimate(self, replicates: np.ndarray) -> Estimate:
        """replicates: [replicates, seeds]"""
        return replace(estimate_sum([(self, replicates)]), jackknife=(self.sampled, replicates[: 1 + self.n_units]))


def difference(a: Estimate, b: Estimate, seeds_of_a: list[bool], seeds_of_b: list[bool]) -> Estimate:
    """`a` less `b`, paired by the marked seeds, and by document if they come from the same ones."""
    if a.jackknife is None or b.jackknife is None:
        return Estimate()
    (first, of_a), (second, of_b) = a.jackknife, b.jackknife
    parts = [(first, of_a[:, seeds_of_a]), (second, -of_b[:, seeds_of_b])]
    if first.population == second.population:
        units = np.union1d(first.units, second.units)
        aligned = []
        for sampled, replicates in parts:
            own = np.tile(replicates[0], (1 + len(units), 1))  # leaving out a unit that it lacks changes nothing
            own[1 + np.searchsorted(units, sampled.units)] = replicates[1:]
            aligned.append(own)
        parts = [(Sampled(first.population, first.contributes | second.contributes, units), net_sum(aligned))]
    return estimate_sum([(Resampling(np.empty(0), sampled), replicates) for sampled, replicates in parts])


def net_sum(terms: list[np.ndarray]) -> np.ndarray:
    """Add up terms that may cancel. What only rounding leaves of a tie is zero, or it would pass for a finding."""
    total = np.sum(terms, axis=0)
    return np.where(np.abs(total) < _ROUNDING * np.abs(terms).sum(axis=0), 0, total)


def estimate_sum(parts: list[tuple[Resampling, np.ndarray]]) -> Estimate:
    """The sum of statistics of separate samples of documents, such as corpora, on the same seeds."""
    per_seed = net_sum([replicates[0] for _, replicates in parts])
    seeds, units = len(per_seed), min(part.n_units for part, _ in parts)
    documents = sum(part.n_documents for part, _ in parts)
    counts = Estimate(float(per_seed.mean()), n_documents=documents, n_seeds=seeds, n_units=units)
    if units < 2 or not math.isfinite(counts.value):
        return counts

    # A jackknife variance is (n - 1) / n times the sum of squares, which is (n - 1) times np.var.
    document_variance = float(sum((p.n_units - 1) * r[1 : 1 + p.n_units].mean(axis=1).var() for p, r in parts))
    seed_variance = float(per_seed.var(ddof=1)) if seeds > 1 else 0.0
    half = _margin(document_variance, units, seed_variance, seeds, 1 - LEVEL)
    draws = np.sum([replicates[1 + part.n_units :].mean(axis=1) for part, replicates in parts], axis=0)
    draws = draws[np.isfinite(draws)]
    boot = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]) if len(draws) else (math.nan, math.nan)
    return replace(
        counts,
        low=counts.value - half,
        high=counts.value + half,
        boot_low=float(boot[0]),
        boot_high=float(boot[1]),
        document_variance=document_variance,
        seed_variance=seed_variance,
        p=_p_value(counts.value, document_variance, units, seed_variance, seeds),
    )


def as_share(estimate: Estimate, is_difference: bool) -> Estimate:
    """Cut the interval of a share, or of a difference of two, to the values that it can have.

    Where every unit is right, or every one wrong, their spread is zero. The binomial bound then gives the open end.
    """
    e, bound = estimate, ((1 - LEVEL) / 2) ** (1 / max(1, estimate.n_units))
    if e.value in (0, 1) and not is_difference:
        e = replace(e, low=bound * e.value, high=1 - bound * (1 - e.value))
    return replace(e, low=float(np.maximum(e.low, -is_difference)), high=float(np.minimum(e.high, 1)))


def across_seeds(values: list[float]) -> Estimate:
    """The mean of a number that depends on the seed alone, with Student's interval."""
    mean, seeds = float(np.mean(values)), len(values)
    spread = 0.0, 2, float(np.var(values, ddof=1)) if seeds > 1 else math.nan, seeds
    half = _margin(*spread, 1 - LEVEL)
    return Estimate(mean, mean - half, mean + half, n_seeds=seeds, p=_p_value(mean, *spread))


def _margin(document_variance: float, units: int, seed_variance: float, seeds: int, alpha: float) -> float:
    """Half the width of Banerjee's interval, which misses the truth with a chance of at most `alpha`.

    Each variance gets the t quantile of its own degrees of freedom, so seeds that agree by luck gain none.
    """
    for_documents, for_seeds = stdtrit([units - 1, max(seeds - 1, 1)], alpha / 2)
    return math.sqrt(for_documents**2 * document_variance + for_seeds**2 * seed_variance / seeds)


def _p_value(value: float, document_variance: float, units: int, seed_variance: float, seeds: int) -> float:
    """The smallest `alpha` at which the interval excludes zero."""

    def overlap(log_alpha: float) -> float:
        return _margin(document_variance, units, seed_variance, seeds, math.exp(log_alpha)) - abs(value)

    if math.isnan(value + document_variance + seed_variance):
        return math.nan
    if overlap(0) >= 0:
        return 1.0
    if overlap(math.log(_SMALLEST_P)) <= 0:
        return _SMALLEST_P
    return math.exp(brentq(overlap, math.log(_SMALLEST_P), 0))


def p_on_a_task(p: float, seeds: int) -> float:
    """Make a p valid where a run either finds the solution or does not.

    The t distribution understates the tails of such seeds, by up to a half. And of two equal models, one solves the
    task at every seed and the other at none with a chance of up to `2 / 4 ** seeds`, however steady that looks.
    """
    return min(1.0, max(2 * p, 2 * 0.25**seeds))


def seeds_for_a_task(tests: int) -> int:
    """The fewest seeds that give a valid verdict on a task, in a family of that many tests."""
    return next(seeds for seeds in count(_FEWEST_SEEDS_THAT_SPLIT) if tests * p_on_a_task(0, seeds) < 1 - LEVEL)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's correction of a family of p-values. The chance of any false positive is then at most their level."""
    order, corrected = np.argsort(p), np.empty(len(p))
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return corrected


@dataclass(frozen=True)
class Shortfall:
    """Further documents and seeds, taken together, that would detect an effect of a given size."""

    limited_by: str
    more_documents: float
    more_seeds: float


def shortfall(estimate: Estimate, size: float) -> Shortfall:
    """What would detect an effect of `size` with 80% power: more of what limits the study, or else more of both."""
    e = estimate
    limited_by = "seeds" if e.seed_variance / e.n_seeds > e.document_variance else "documents"

    def suffices(units: int, seeds: int) -> bool:
        spread = e.document_variance * e.n_units / units, units, e.seed_variance, seeds
        return _margin(*spread, 1 - LEVEL) + _margin(*spread, 2 * (1 - _POWER)) <= size

    alone = (False, True) if limited_by == "seeds" else (True, False)
    for grow_documents, grow_seeds in (alone, (True, True)):
        for factor in np.geomspace(1, _MOST_GROWTH, 700):
            units = round(e.n_units * factor) if grow_documents else e.n_units
            seeds = round(e.n_seeds * factor) if grow_seeds else e.n_seeds
            if suffices(units, seeds):
                return Shortfall(limited_by, round(e.n_documents * (units / e.n_units - 1)), seeds - e.n_seeds)
    return Shortfall(limited_by, math.nan, math.nan)


class Term(NamedTuple):
    """A mean over documents: `factor` times the total of `sums` over the total of `counts`, both [documents]."""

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
        net_sum([term.factor * divide(weights @ term.sums, weights @ term.counts) for term in terms])
        for terms in per_seed
    ]
    return resampling.estimate(np.stack(replicates, axis=1))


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
    held = [ratio, *(r for r in _RATIOS if not estimate_sum([(s, a - r * b) for s, a, b in parts]).significant)]
    high = max(held) if bottom.significant else math.inf
    p = estimate_sum([(s, a - b) for s, a, b in parts]).p
    if min(held) <= 1 <= high and p < 1 - LEVEL:  # the ratios that hold lie on both sides of one
        p = 1.0
    return replace(top.blank(), value=ratio, low=float(min(held)), high=float(high), p=p)
