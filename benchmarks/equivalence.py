"""How often is a difference called equivalent although it is as large as the margin? Part of `calibration`."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.false_findings import Row
from benchmarks.harness import Finding
from hrope.evaluation.verdicts import decide
from hrope.stats.intervals import ALPHA, Sampling, Term, estimate_terms

_MARGIN, _DOCUMENTS, _SEEDS = 0.05, 40, 8
_NOISES = 0.005, 0.02  # the standard deviation between seeds; that from the documents is half as large
_FAILING = {None: "normal seeds", 0.5: "half of all seeds fail", 0.1: "a tenth of all seeds fail"}


def called_equivalent(truth: float, noise: float, failing: float | None, size: int, families: int = 1500) -> float:
    """The share of families in which some difference of `truth` is called equivalent.

    With `failing`, the scores are a task's, and the whole difference comes from that share of the seeds.
    """
    rng = np.random.default_rng(0)
    sampling = Sampling(np.arange(_DOCUMENTS), draws=0)

    def row() -> Row:
        effects = truth if failing is None else (rng.random(_SEEDS) < failing) * truth / failing
        of_document = rng.normal(0, noise / 2 * _DOCUMENTS**0.5, _DOCUMENTS)
        terms = [[Term(of_document + own, np.ones(_DOCUMENTS))] for own in rng.normal(effects, noise, _SEEDS)]
        estimate = estimate_terms(terms, sampling)
        return Row(estimate.p, failing is not None, _SEEDS, p_beyond=estimate.p_beyond(_MARGIN))

    decided = (decide([row() for _ in range(size)]) for _ in range(families))
    return float(np.mean([any(each and each.p_equivalent < ALPHA for each in family) for family in decided]))


def findings() -> Iterator[Finding]:
    for (failing, kind), size in product(_FAILING.items(), (1, 8)):
        worst = max(called_equivalent(_MARGIN, noise, failing, size) for noise in _NOISES)
        yield Finding(f"False equivalence in {size} test(s), eight seeds, {kind}", [worst], high=0.06)
