"""The one path from an estimate to a verdict. An analysis only declares its questions."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from hrope.evaluation.rows import Flag, caveat
from hrope.evaluation.tables import TableLine
from hrope.stats.intervals import LEVEL, holm, p_on_a_task, seeds_for_a_task

Verdict = Literal["yes", "no", "not significant", "too little data", "not comparable"]
Side = Literal["below", "above", "either side"]
MORE_TEXT = "split=both max_documents=all max_windows=all"

ONE_SEED = caveat("one_seed", "one seed cannot show the noise of training: train with -m seed=0,1,2")
TOO_LITTLE = caveat("too_little", "for more data, set {}")
FEW_SEEDS_ON_A_TASK = caveat(
    "few_seeds", "a run either solves a task or does not, so this verdict needs {} seeds: train with -m seed={}"
)
TESTED_ONCE = caveat("tested_once", "the same difference is tested once, under '{}'")
CORRECTED = caveat("corrected", "this interval is not corrected as p and the verdict are, in a family of {}")


@dataclass(frozen=True)
class Question:
    """A question that each pooled row of its `quantities` answers, by the side of `null` on which it lies."""

    text: str
    quantities: str  # a pattern
    yes: Side
    null: float = 0
    beside: str = ""  # a quantity that is shown with the answers, and gets no verdict here
    fallback: str = ""  # is shown where the quantity has no value, and answers in its place
    asks_for_well: bool = False  # then a missing well is itself the answer, and the fallback is only shown
    more: str = MORE_TEXT  # the settings that give more data
    main: bool = True  # whether it belongs among the report's first findings
    at: tuple[float, ...] = ()  # the values of x that it is about; by default, any
    opposite: str = ""  # a quantity for which the other side says yes, as an accuracy does beside losses

    def verdict(self, quantity: str, value: float, corrected_p: float) -> Verdict:
        if corrected_p >= 1 - LEVEL:
            return "not significant"
        side = "below" if (value < self.null) != (quantity == self.opposite) else "above"
        return "yes" if self.yes in ("either side", side) else "no"

    def shown(self, rows: Iterable[TableLine]) -> list[TableLine]:
        """Those of an analysis's rows that stand under this question, in order."""
        rows = [row for row in rows if not row.run and row.stands_alone and row.status != "not_applicable"]
        rows = [row for row in rows if not self.at or row.x in self.at]
        fallbacks = {_subject(row): [row] for row in rows if row.quantity == self.fallback and not np.isnan(row.value)}
        shown = [row for row in rows if row.quantity == self.beside]
        for row in (row for row in rows if re.fullmatch(self.quantities, row.quantity)):
            shown += [row, *(fallbacks.get(_subject(row), ()) if np.isnan(row.value) else ())]
        return sorted(shown, key=lambda row: row.x if row.at else 0)

    def answers(self, rows: Iterable[TableLine]) -> list[TableLine]:
        """The rows that get a verdict."""
        shown = self.shown(rows)
        others = {_subject(row): row for row in shown if row.quantity == self.fallback and not self.asks_for_well}
        return [others.get(_subject(row), row) for row in shown if re.fullmatch(self.quantities, row.quantity)]


def gap_question(text: str, quantity: str, yes: Side) -> Question:
    """A question that a quantity's gap answers, with each model's own value beside it."""
    return Question(text, f"{quantity}_gap", yes, beside=quantity)


def _subject(row: TableLine) -> tuple[str, str, str]:
    return row.corpus, row.model, row.control


Test = tuple[Question, TableLine]


def judge(rows: pd.DataFrame, questions: Iterable[Question]) -> pd.DataFrame:
    """One analysis's rows, with the question, p-values and verdict of each that answers a question.

    The tests of a question are one family for Holm's correction, whatever their corpus, model and control. A
    difference that answers several questions is tested under the first, and joins their families into one.
    """
    rows, lines = rows.copy(), list(rows.itertuples())

    def record(question: Question, row: TableLine, verdict: Verdict, *flags: Flag) -> None:
        flags = (*row.flags, *flags)
        found = {"question": question.text, "verdict": verdict, "flags": flags, "note": "; ".join(map(str, flags))}
        for column, value in found.items():
            rows.at[row.Index, column] = value

    families: list[dict[Hashable, list[Test]]] = []
    for question in questions:
        family: dict[Hashable, list[Test]] = {}
        for row in question.answers(lines):
            if obstacle := _obstacle(question, row):
                record(question, row, obstacle[0], *obstacle[1])
            else:
                family.setdefault(_what_is_tested(row), []).append((question, row))
        for earlier in [other for other in families if other.keys() & family.keys()]:
            families.remove(earlier)
            family = {key: earlier.get(key, []) + family.get(key, []) for key in earlier | family}
        families.append(family)

    for family in families:
        needed = seeds_for_a_task(len(family))
        seeds = ",".join(map(str, range(needed)))
        firsts = [tests[0][1] for tests in family.values()]
        for tests, decision in zip(family.values(), decide(firsts), strict=True):
            first_question, first = tests[0]
            for question, row in tests:
                if decision is None:
                    record(question, row, "too little data", FEW_SEEDS_ON_A_TASK(needed, seeds))
                    continue
                flags = [] if row is first else [TESTED_ONCE(first_question.text)]
                if decision.p_holm >= 1 - LEVEL and (row.ci_low > question.null or row.ci_high < question.null):
                    flags.append(CORRECTED(len(family)))
                record(question, row, question.verdict(row.quantity, row.value, decision.p_holm), *flags)
            if decision:
                rows.at[first.Index, "p_value"], rows.at[first.Index, "p_holm"] = decision
    return rows


class Decision(NamedTuple):
    p_value: float
    p_holm: float


def decide(family: Sequence[TableLine]) -> list[Decision | None]:
    """The p-values of a family's rows. A row on a task gets None if it has too few seeds for a valid one."""
    needed, tested = seeds_for_a_task(len(family)), {}
    for place, row in enumerate(family):
        if not row.is_task:
            tested[place] = 1.0 if row.status == "no_well" else row.p
        elif row.n_seeds >= needed:
            tested[place] = p_on_a_task(row.p, row.n_seeds)
    corrected = dict(zip(tested, holm(np.array(list(tested.values()))), strict=True))
    return [Decision(tested[place], corrected[place]) if place in tested else None for place in range(len(family))]


def _what_is_tested(row: TableLine) -> Hashable:
    """Equal for rows that give one difference between the same models, in either order and under any name."""
    if not row.sides or row.status != "ok":
        return row.Index
    return row.sides, row.at, f"{abs(row.value):.6g}", f"{row.p:.4g}"


def _obstacle(question: Question, row: TableLine) -> tuple[Verdict, tuple[Flag, ...]] | None:
    """The verdict on a row that cannot be tested, and what would mend that."""
    if not row.is_matched:
        return "not comparable", ()
    lacks_text = row.status != "no_well" and (np.isnan(row.value) or np.isnan(row.p))
    advice = (ONE_SEED,) if row.needs_seeds and not row.is_task else ()  # `judge` names the seeds that a task needs
    if lacks_text:
        return "too little data", (*advice, TOO_LITTLE(question.more))
    return ("too little data", advice) if advice else None
