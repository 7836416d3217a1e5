"""The one path from an estimate to a verdict. An analysis only declares its questions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from hrope.evaluation.rows import Flag, caveat
from hrope.evaluation.tables import TableLine
from hrope.stats.intervals import LEVEL, holm

Verdict = Literal["yes", "no", "not significant", "too little data", "not comparable"]
Side = Literal["below", "above", "either side"]
MORE_TEXT = "split=both max_documents=all max_windows=all"

ONE_SEED = caveat("one_seed", "one seed cannot show the noise of training: train with -m seed=0,1,2")
TOO_LITTLE = caveat("too_little", "for more data, set {}")
CORRECTED = caveat("corrected", "this interval is not corrected for the question's {} tests, but p and the verdict are")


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


def judge(rows: pd.DataFrame, questions: Iterable[Question]) -> pd.DataFrame:
    """One analysis's rows, with the question, p-values and verdict of each that answers a question.

    The tests of a question are one family for Holm's correction, whatever their corpus, model and control.
    """
    rows, lines = rows.copy(), list(rows.itertuples())
    for question in questions:
        answers = question.answers(lines)
        tested = {
            row.Index: 1.0 if row.status == "no_well" else row.p for row in answers if not _obstacle(question, row)
        }
        corrected = dict(zip(tested, holm(np.array(list(tested.values()))), strict=True))
        for row in answers:
            p_value, p_holm = tested.get(row.Index, np.nan), corrected.get(row.Index, np.nan)
            verdict, flags = _obstacle(question, row) or (question.verdict(row.quantity, row.value, p_holm), ())
            excludes = row.ci_low > question.null or row.ci_high < question.null
            flags = (*row.flags, *flags, *[CORRECTED(len(tested))] * bool(excludes and p_holm >= 1 - LEVEL))
            found = {"question": question.text, "verdict": verdict, "p_value": p_value, "p_holm": p_holm}
            for column, value in (found | {"flags": flags, "note": "; ".join(map(str, flags))}).items():
                rows.at[row.Index, column] = value
    return rows


def _obstacle(question: Question, row: TableLine) -> tuple[Verdict, tuple[Flag, ...]] | None:
    """The verdict on a row that cannot be tested, and what would mend that."""
    if not row.is_matched:
        return "not comparable", ()
    lacks_text = row.status != "no_well" and (np.isnan(row.value) or np.isnan(row.p))
    advice = (ONE_SEED,) * row.needs_seeds + (TOO_LITTLE(question.more),) * bool(lacks_text)
    return ("too little data", advice) if advice else None
