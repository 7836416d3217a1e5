"""How often does a whole trial err, where wins decide which controls are trained? Part of `calibration`.

A trial has six tasks, whose runs solve them or do not, and three scores on text. Its seeds are fixed beforehand.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks.false_findings import Row
from benchmarks.harness import Finding
from hrope.evaluation.verdicts import decide
from hrope.stats.intervals import ALPHA, Sampling, Term, estimate_terms

_TASKS, _SCORES, _SEEDS, _DOCUMENTS = 6, 9, 8, 40
_SAMPLING = Sampling(np.arange(_DOCUMENTS), draws=0)


def _runs(lead: float, rng: np.random.Generator) -> np.ndarray:
    """An arm's results [scores, seeds]. `lead` runs from 0, the baseline's level, to 1, far ahead of that."""
    solved = rng.random((_TASKS, _SEEDS)) < 0.1 + 0.9 * lead
    on_text = rng.normal(0.04 * lead, 0.01, (_SCORES - _TASKS, _SEEDS))
    return np.concatenate([solved + rng.normal(0, 0.02, solved.shape), on_text])


def _significant(gaps: np.ndarray, scores: list[int], rng: np.random.Generator, untried: int = 0) -> list[int]:
    """Those of the `scores` on which the gaps [scores, seeds] get the verdict better or worse."""
    rows = []
    for score in scores:
        of_document = rng.normal(0, 0.002 * _DOCUMENTS**0.5, _DOCUMENTS)
        terms = [[Term(of_document + gap, np.ones(_DOCUMENTS))] for gap in gaps[score]]
        rows.append(Row(estimate_terms(terms, _SAMPLING).p, score < _TASKS, _SEEDS))
    decided = decide(rows, untried)
    return [score for score, p in zip(scores, decided, strict=True) if p and p.p_holm < ALPHA]


def errors(lead: float, trials: int = 2000) -> tuple[float, float]:
    """The shares of trials with a finding against the baseline, and against a control that is as good as its arm."""
    rng = np.random.default_rng(0)
    found = np.zeros(2)
    for _ in range(trials):
        baseline, encoding, control = _runs(0, rng), _runs(lead, rng), _runs(lead, rng)
        differing = _significant(encoding - baseline, list(range(_SCORES)), rng)
        wins = {score for score in differing if encoding[score].mean() > baseline[score].mean()}
        if wins and max(wins) >= _TASKS:  # one control on the text gives all three of its scores
            wins |= set(range(_TASKS, _SCORES))
        untried = _SCORES - len(wins)
        found += bool(differing), bool(wins and _significant(encoding - control, sorted(wins), rng, untried))
    return found[0] / trials, found[1] / trials


def findings() -> Iterator[Finding]:
    against_baseline, against_control = errors(0)
    yield Finding("Trials with a false finding against the baseline", [against_baseline], high=0.06)
    worst = max(against_control, *(errors(lead)[1] for lead in (0.3, 0.6, 1)))
    yield Finding("Trials with a false finding against a control that a win has called for", [worst], high=0.06)
