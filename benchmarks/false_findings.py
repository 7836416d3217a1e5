"""How often does a family of tests have a finding where there is no true effect? Part of `calibration`."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.special import stdtr

from benchmarks.harness import Finding
from hrope.evaluation.verdicts import decide
from hrope.stats.intervals import Sampling, Term, estimate_terms

FAMILIES, SEEDS = (1, 7, 30), (3, 5, 8, 16)
RATIOS = (0.1, 1, 10, 100)  # of the variance that the seeds add to the mean, to that which the documents add
SOLVED = (None, 0.5, 0.2)  # the chance that a run solves its task; None: normal seeds, as on text
_DOCUMENTS, _TESTS, _MOST_FAMILIES = 40, 150_000, 20_000


class Row(NamedTuple):
    """What `decide` reads of a result."""

    p: float
    is_task: bool
    n_seeds: int
    status: str = "ok"
    p_beyond: float = 1.0


def _seed_effects(shape: tuple[int, int], solved: float | None, rng: np.random.Generator) -> np.ndarray:
    """The difference between two equal models at each seed, with a variance near 1."""
    if solved is None:
        return rng.normal(size=shape)
    model, control = (rng.random((2, *shape)) < solved) + rng.normal(0, 0.02, (2, *shape))
    return (model - control) / np.sqrt(2 * solved * (1 - solved))


def false_findings(
    seeds: int, solved: float | None, ratio: float, tests: int = _TESTS
) -> dict[int, tuple[float | None, float]]:
    """By a family's size, the share with a finding: under hrope's rule, if it gives verdicts, and Satterthwaite's."""
    rng = np.random.default_rng([seeds, SOLVED.index(solved), RATIOS.index(ratio)])
    of_document = rng.normal(0, _DOCUMENTS**0.5, (tests, _DOCUMENTS))
    of_seed = _seed_effects((tests, seeds), solved, rng) * (ratio * seeds) ** 0.5
    from_documents, from_seeds = of_document.var(axis=1, ddof=1) / _DOCUMENTS, of_seed.var(axis=1, ddof=1) / seeds
    t = np.abs(of_document.mean(axis=1) + of_seed.mean(axis=1)) / np.sqrt(from_documents + from_seeds)
    freedom = (from_documents + from_seeds) ** 2 / (from_documents**2 / (_DOCUMENTS - 1) + from_seeds**2 / (seeds - 1))
    satterthwaite, ours = 2 * stdtr(freedom, -t), np.ones(tests)
    sampling, ones = Sampling(np.arange(_DOCUMENTS), draws=0), np.ones(_DOCUMENTS)
    for test in np.flatnonzero(t > 1.9):  # no smaller t can be significant, with any degrees of freedom
        ours[test] = estimate_terms([[Term(of_document[test] + own, ones)] for own in of_seed[test]], sampling).p

    rates = {}
    for size in FAMILIES:
        count = min(tests // size, _MOST_FAMILIES)
        families, earlier = (p[: count * size].reshape(count, size) for p in (ours, satterthwaite))
        decisions = [decide([Row(p, solved is not None, seeds) for p in family]) for family in families]
        found = [min(each.p_holm for each in family if each) < 0.05 for family in decisions if any(family)]
        rates[size] = float(np.mean(found)) if found else None, float(np.mean(earlier.min(axis=1) < 0.05 / size))
    return rates


def findings() -> Iterator[Finding]:
    """A line for each kind of seed, their number and a family's size, with the worst of the `RATIOS`."""
    cases = list(product(SEEDS, SOLVED, RATIOS))
    rates = dict(zip(cases, Parallel(n_jobs=-1)(delayed(false_findings)(*case) for case in cases), strict=True))
    worst_earlier = 0.0
    for solved, seeds, size in product(SOLVED, SEEDS, FAMILIES):
        ours, earlier = zip(*(rates[seeds, solved, ratio][size] for ratio in RATIOS), strict=True)
        kind = "normal seeds" if solved is None else f"seeds of which {solved:.0%} solve the task"
        detail = "no verdict; " * (None in ours) + f"Satterthwaite's rule has {max(earlier):.3f}"
        worst = max(rate or 0 for rate in ours)
        yield Finding(f"False findings in {size} test(s), {seeds} {kind}", [worst], high=0.06, detail=detail)
        worst_earlier = max(worst_earlier, *earlier)
    yield Finding("The most false findings under Satterthwaite's rule, which must fail", [worst_earlier], low=0.06)
