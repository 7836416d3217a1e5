"""The base class of the analyses. An analysis measures, summarises, and then shows what it has found."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Self

import pandas as pd

from hrope.core.settings import Settings
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.plots import ReportFigure
from hrope.evaluation.rows import ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, listing
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.intervals import difference

LOG_ATTENTION, NATS = "log attention", "nats a token"


class Analysis(Settings):
    """One topic of the report. Its fields are the keys under `analysis.<name>`."""

    name: ClassVar[str]
    title: ClassVar[str] = ""  # the question that heads its part of the report
    questions: ClassVar[tuple[Question, ...]] = ()
    # By quantity, its name in plain words. A gap's and a contrast's follow from it.
    titles: ClassVar[dict[str, str]] = {}
    units: ClassVar[dict[str, str]] = {}  # by a pattern for the start of a quantity; the first that matches counts
    main: ClassVar[tuple[str, ...]] = ()  # the few quantities that are judged under `compare=` and shown by step
    compared: ClassVar[str] = ""  # a pattern for those that `compare=` gives a contrast of, beyond the main ones
    effects: ClassVar[tuple[str, ...]] = ()  # those in the figure of effects
    table: ClassVar[tuple[str, ...]] = ()  # the columns of its table; by default every single number has a line
    terms: ClassVar[dict[str, str]] = {}  # the words of its verdicts and figures that a newcomer needs explained
    changes_with_training: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = ("text",)  # what the models that it measures were trained on: text, or a task
    x_title: ClassVar[str] = ""  # such as "at size {:g}", if each x is a result of its own and no point of a curve

    def with_shared_settings(self, others: Iterable["Analysis"]) -> Self:
        """This analysis, having taken from the other chosen ones any settings that it shares with them."""
        return self

    def suits(self, subject: Subject) -> bool:
        return ("a task" if subject.task else "text") in self.reads

    def applies(self, subject: Subject) -> bool:
        return self.obstacle(subject) is None

    def obstacle(self, subject: Subject) -> str | None:
        if not self.suits(subject):
            other = "analysis=task" if subject.task else "another analysis, such as loss"
            return f"This analysis is for models that were trained on {self.reads[0]}. Choose {other}."
        return self.why_not_applicable(subject)

    def why_not_applicable(self, subject: Subject) -> str | None:
        """The reason that this analysis cannot be made of a model, or None. Most analyses need text."""
        return None if subject.has_corpus else "A pretrained model needs text to be measured on. Add corpus=<name>."

    def measurements(self, subject: Subject) -> list[Measurement]:
        """What the model must be run for. The engine does that in its workers, and keeps the arrays on disk."""
        raise NotImplementedError

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        """The rows of results.csv, from `study.data`. The study has only the models that this analysis applies to."""
        raise NotImplementedError

    def asks(self, rows: pd.DataFrame) -> Sequence[Question]:
        """Its questions. Only a user's analysis needs its `rows` to know them."""
        return self.questions

    def main_quantities(self, rows: pd.DataFrame) -> Sequence[str]:
        return self.main

    def compares(self, quantity: str) -> bool:
        return quantity in self.main or bool(self.compared and re.fullmatch(self.compared, quantity))

    def title_of(self, quantity: str) -> str:
        for ending, words in (("_contrast", "change of {}"), ("_gap", "gap in {}"), ("_difference", "{}")):
            if quantity.endswith(ending) and quantity not in self.titles:
                return words.format(self.title_of(quantity.removesuffix(ending)))
        return self.titles.get(quantity, quantity.replace("_", " "))

    def unit_of(self, quantity: str) -> str:
        return next((unit for pattern, unit in self.units.items() if re.match(pattern, quantity)), "")

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        """The first row less the second. `arms` are the groups of both in turn, at the seeds that all have."""
        seeds = arms[0].seeds
        columns = ([s.seed in seeds for s in row.groups[0].subjects] for row in (variant, baseline))
        estimate = difference(variant.estimate, baseline.estimate, *columns)
        return ResultRow(arms[0], variant.quantity, estimate, variant.x)

    def figures(self, findings: Findings) -> Iterable[ReportFigure]:
        return ()

    def tables(self, findings: Findings) -> Iterable[Table]:
        if self.table:
            return [findings.table(findings.name, "Each model's values", self.table)]
        rows = findings.pooled().query("x.isna() and status != 'not_applicable'")
        return [listing(findings.name, "Values", rows.itertuples())]


class AxisAnalysis(Analysis):
    """An analysis of one coordinate."""

    axis: str = "paragraph"  # or sentence, or any further axis of the model or the corpus

    def why_not_applicable(self, subject: Subject) -> str | None:
        if not subject.has_corpus:
            return super().why_not_applicable(subject)
        known = subject.corpus.info.segment_axes
        known += [axis for axis in subject.axes if subject.sees(axis) and axis not in (*known, "token")]
        if self.axis not in known:
            return f"Neither the model nor the corpus has segments of '{self.axis}'. Choices: {', '.join(known)}."
        return None
