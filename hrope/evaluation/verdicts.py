"""From an estimate to a verdict. An analysis only declares its `Question`s.

`judge` finds the rows that answer each question and tests them, and `verdict` is the one place where a verdict is made.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from hrope.evaluation.rows import NOT_MATCHED, Flag, caveat
from hrope.evaluation.tables import TableLine
from hrope.stats.intervals import ALPHA, holm, p_beyond_on_a_task, p_on_a_task, seeds_for_a_task

Verdict = Literal["yes", "no", "equivalent", "not significant", "too little data", "not comparable"]
Side = Literal["below", "above", "either side"]
MORE_TEXT = "split=both max_documents=all max_windows=all"
whose = attrgetter("corpus", "model", "control")  # whom a row is about

ONE_SEED = caveat("one_seed", "one seed cannot show the noise of training: train with -m seed=0,1,2")
TOO_LITTLE = caveat("too_little", "for more data, set {}")
FEW_SEEDS_ON_A_TASK = caveat(
    "few_seeds", "a run either solves a task or does not, so this verdict needs {} seeds: train with -m seed={}"
)
TESTED_ONCE = caveat("tested_once", "the same difference is tested once, under '{}'")
WITHIN = Flag("within", "the difference lies within {:g} either way, with a corrected p of {:.2g} of its own")
RARE_FAILURES = caveat("rare_failures", "equivalence on a task cannot rule out failures at under {:.0%} of all seeds")
CORRECTED = caveat("corrected", "this interval is not corrected as p and the verdict are, in a family of {}")


@dataclass(frozen=True)
class Question:
    """A question that each pooled row of its `quantities` answers, by the side of `null` on which the row lies."""

    text: str
    quantities: str  # a pattern
    yes: Side
    null: float = 0
    beside: str = ""  # a quantity that is shown with the answers, and gets no verdict here
    fallback: str = ""  # a quantity that is shown where a row has no value, and that answers in the row's place
    asks_for_well: bool = False  # if so, a row with the status "no_well" is "not significant", whatever its fallback
    more: str = MORE_TEXT  # the settings that give more data
    main: bool = True  # whether the question belongs among the report's first findings
    at: tuple[float, ...] = ()  # the values of x that the question is about; by default, any
    opposite: tuple[str, ...] = ()  # quantities for which the other side says yes, as an accuracy does beside losses
    least_tests: int = 0  # in each family, where results have decided which of the possible tests are made

    def families(self, rows: Iterable[TableLine]) -> list[list[TableLine]]:
        """The rows that get a verdict, in the families that are corrected together."""
        return [self.answers(rows)]

    def shown(self, rows: Iterable[TableLine]) -> list[TableLine]:
        """The rows that stand under this question in the report, in order."""
        rows = [row for row in rows if not row.run and row.stands_alone and row.status != "not_applicable"]
        if self.at:
            rows = [row for row in rows if row.x in self.at]
        fallbacks = {whose(row): row for row in rows if row.quantity == self.fallback and not np.isnan(row.value)}
        shown = [row for row in rows if row.quantity == self.beside]
        for row in rows:
            if re.fullmatch(self.quantities, row.quantity):
                shown.append(row)
                if np.isnan(row.value) and whose(row) in fallbacks:
                    shown.append(fallbacks[whose(row)])
        return sorted(shown, key=lambda row: row.x if row.x_title else 0)

    def answers(self, rows: Iterable[TableLine]) -> list[TableLine]:
        """The rows that get a verdict."""
        shown = self.shown(rows)
        fallbacks = {whose(row): row for row in shown if row.quantity == self.fallback and not self.asks_for_well}
        return [fallbacks.get(whose(row), row) for row in shown if re.fullmatch(self.quantities, row.quantity)]


def gap_question(text: str, quantity: str, yes: Side) -> Question:
    """A question that a quantity's gap answers, with each model's own value beside the gap."""
    return Question(text, f"{quantity}_gap", yes, beside=quantity)


class PValues(NamedTuple):
    """The two-sided p of a difference, before and after Holm's correction, and the corrected p of its equivalence."""

    p_value: float
    p_holm: float
    p_equivalent: float = 1.0


@dataclass
class Test:
    """The test of one difference: the first question and row that ask for the test, and its outcome."""

    question: Question
    row: TableLine
    family_size: int = 0
    p_values: PValues | None = None  # None on a task with too few seeds


def verdict(question: Question, row: TableLine, test: Test | None) -> tuple[Verdict, list[Flag]]:
    """The verdict on one row, and the remarks that go with it. A row that cannot be tested has no `test`."""
    if NOT_MATCHED in row.flags:
        return "not comparable", []
    if not test:
        return "too little data", _lacking(question, row)
    if not test.p_values:
        seeds = seeds_for_a_task(test.family_size)
        return "too little data", [FEW_SEEDS_ON_A_TASK(seeds, ",".join(map(str, range(seeds))))]

    remarks = [] if row is test.row else [TESTED_ONCE(test.question.text)]
    if row.margin and test.p_values.p_equivalent < ALPHA:  # even if the difference is not zero
        remarks.append(WITHIN(row.margin, test.p_values.p_equivalent))
        if row.is_task:
            remarks.append(RARE_FAILURES(1 - ALPHA ** (1 / row.n_seeds)))
        return "equivalent", remarks
    if test.p_values.p_holm >= ALPHA:
        if row.ci_low > question.null or row.ci_high < question.null:
            remarks.append(CORRECTED(test.family_size))
        return "not significant", remarks
    is_below = row.value < question.null
    if row.quantity in question.opposite:
        is_below = not is_below
    side = "below" if is_below else "above"
    return "yes" if question.yes in (side, "either side") else "no", remarks


def _lacking(question: Question, row: TableLine) -> list[Flag]:
    """Advice on whatever a row lacks for a test: seeds or text. The seeds that a task needs depend on its family."""
    advice = [ONE_SEED] if row.needs_seeds and not row.is_task else []
    if row.status != "no_well" and np.isnan([row.value, row.p]).any():
        advice.append(TOO_LITTLE(question.more))
    return advice


def judge(rows: pd.DataFrame, questions: Iterable[Question]) -> pd.DataFrame:
    """Fill in the question, the p-values and the verdict of each row that answers a question.

    The tests of a question are one family for Holm's correction, whatever their corpus, model and control. A
    difference that answers several questions is tested once, under the first, and joins their families into one.
    """
    lines = list(rows.itertuples())
    answers = []
    tests: dict[Hashable, Test] = {}
    families: list[set[Hashable]] = []
    for question in questions:
        for members in question.families(lines):
            family = set()
            for row in members:
                test = None
                if NOT_MATCHED not in row.flags and not _lacking(question, row):
                    test = tests.setdefault(_difference(row), Test(question, row))
                    family.add(_difference(row))
                answers.append((question, row, test))
            joined = family.union(*(other for other in families if other & family))
            families = [other for other in families if not other & family] + [joined]

    for family in filter(None, families):
        members = [tests[difference] for difference in family]
        size = max(len(family), *(test.question.least_tests for test in members))
        for test, p_values in zip(members, decide([test.row for test in members], size - len(family)), strict=True):
            test.family_size = size
            test.p_values = p_values

    judged = rows.copy()
    for question, row, test in answers:
        answer, remarks = verdict(question, row, test)
        flags = (*row.flags, *remarks)
        cells: dict[str, object] = {"question": question.text, "verdict": answer, "flags": flags}
        cells["note"] = "; ".join(map(str, flags))
        if test and test.p_values and row is test.row:
            cells |= {"p_value": test.p_values.p_value, "p_holm": test.p_values.p_holm}
        for column, cell in cells.items():
            judged.at[row.Index, column] = cell
    return judged


def _difference(row: TableLine) -> Hashable:
    """A key that is equal for rows with one difference between the same models, in either order and under any name.

    Two analyses may add up the same numbers in another order, so the value and its p are compared after rounding.
    """
    if not row.sides or row.status != "ok":
        return row.Index
    return row.sides, row.x_title, f"{abs(row.value):.6g}", f"{row.p:.4g}"


def decide(family: Sequence[TableLine], untried: int = 0) -> list[PValues | None]:
    """The p-values of a family's rows. A row on a task gets None if its seeds are too few for a valid p.

    The family has `untried` further tests, which count as if they had found nothing.
    """
    needed = seeds_for_a_task(len(family) + untried)
    p = {}  # by the row's place: the p against zero, and the p against a difference beyond the margin
    for place, row in enumerate(family):
        if not row.is_task:
            # `stats/well.py` gives the status "no_well" to a curve without a minimum, which has no U* to test.
            p[place] = 1.0 if row.status == "no_well" else row.p, row.p_beyond
        elif row.n_seeds >= needed:
            p[place] = p_on_a_task(row.p, row.n_seeds), p_beyond_on_a_task(row.p_beyond, row.n_seeds)
    against_zero, against_margin = np.reshape([*p.values(), *[(1.0, 1.0)] * untried], (-1, 2)).T
    found = dict(zip(p, map(PValues, against_zero, holm(against_zero), holm(against_margin)), strict=False))
    return [found.get(place) for place in range(len(family))]
