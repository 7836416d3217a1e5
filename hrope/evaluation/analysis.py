"""The base class of the analyses, and the analysis that is made of a user's function.

An analysis names its `measurements`, turns them into rows in `summarise`, declares the `questions` that the rows
answer, and shows what it has found in `tables` and `figures`. The engine calls those in that order.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from data_modules.heldout import HeldOutDocument
from hrope.config.evaluation import Margins
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.core.settings import Settings
from hrope.evaluation.groups import Group
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.plots import Palette, ReportFigure
from hrope.evaluation.rows import ResultRow, mean_and_gap_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, TableLine, listing, tabulate
from hrope.evaluation.verdicts import Question, Side, whose
from hrope.model.subject import Subject
from hrope.runs.differences import partition
from hrope.stats.intervals import Term, difference

LOG_ATTENTION = "log attention"
NATS = "nats a token"
# The quantities by which one model is better than another, each with the side on which it is.
BETTER: dict[str, Side] = {
    "loss": "below",
    "loss_beyond": "below",
    "far_context": "above",
    "saved_near": "above",
    "saved_far": "above",
    "accuracy": "above",
    "mean_accuracy": "above",
}


class WordedQuestion(Question):
    """A question whose verdicts the report shows in other words. results.csv keeps the usual ones."""

    words = {"yes": "better", "no": "worse", "not significant": "undecided"}

    def shown(self, rows: Iterable[TableLine]) -> list[TableLine]:
        return [row._replace(verdict=self.words.get(row.verdict, row.verdict)) for row in super().shown(rows)]


@dataclass(frozen=True)
class Findings:
    """One analysis's part of the results, from which the analysis makes its tables and figures."""

    rows: pd.DataFrame  # without the contrasts of `compare=`
    study: Study
    groups: list[Group]  # those that the analysis applies to
    palette: Palette
    name: str  # of the analysis
    title: str  # the analysis's title, or else its name
    asked: list[tuple[Question, list[TableLine]]]  # each question, with the rows that stand under it

    def pooled(self, *quantities: str) -> pd.DataFrame:
        """The rows that pool seeds, for these quantities or else for all."""
        rows = self.rows[self.rows["run"] == ""]
        return rows[rows["quantity"].isin(quantities)] if quantities else rows

    def plotted(self, *quantities: str) -> pd.DataFrame:
        """The pooled rows that have a value to show."""
        return self.pooled(*quantities).query("status == 'ok'").dropna(subset="value")

    def by_subject(self, *quantities: str) -> list[dict[str, TableLine]]:
        """For each corpus, model and control, its pooled rows by quantity."""
        subjects: list[list[TableLine]] = partition(self.pooled(*quantities).itertuples(), whose)
        return [{row.quantity: row for row in rows} for rows in subjects]

    def table(self, name: str, title: str, quantities: Sequence[str]) -> Table:
        """A line for each corpus and model, and a column for each quantity."""
        titles = {row.quantity: row.title for row in self.pooled(*quantities).itertuples()}
        columns = [quantity for quantity in quantities if quantity in titles]
        lines: list[list[Cell] | str] = []
        for by_quantity in self.by_subject(*columns):
            first = next(iter(by_quantity.values()))
            lines.append([first.corpus, first.model, *map(by_quantity.get, columns)])
        return tabulate(name, title, ["corpus", "model", *(titles[quantity] for quantity in columns)], lines)


class Analysis(Settings):
    """One topic of the report. Its fields are the keys under `analysis.<name>`."""

    name: ClassVar[str]
    title: ClassVar[str] = ""  # the question that heads its part of the report
    questions: ClassVar[tuple[Question, ...]] = ()
    titles: ClassVar[dict[str, str]] = {}  # by quantity, a name in plain words; a gap's and a contrast's follow from it
    units: ClassVar[dict[str, str]] = {}  # by a pattern for the start of a quantity; the first that matches counts
    main: ClassVar[tuple[str, ...]] = ()  # the few quantities that are judged under `compare=` and shown by step
    compared: ClassVar[str] = ""  # a pattern for the further quantities that get a contrast under `compare=`
    effects: ClassVar[tuple[str, ...]] = ()  # the quantities in the figure of effects
    table: ClassVar[tuple[str, ...]] = ()  # the columns of its table; by default every single number has a line
    terms: ClassVar[dict[str, str]] = {}  # the words of its verdicts and figures that a newcomer needs explained
    changes_with_training: ClassVar[bool] = True  # whether it is repeated at every checkpoint that is asked for
    reads: ClassVar[tuple[str, ...]] = ("text",)  # what its models were trained on: "text", or "a task"
    needs_corpus: ClassVar[bool] = True  # whether it measures a model on held-out text or examples
    x_title: ClassVar[str] = ""  # such as "at size {:g}", if each x is a result of its own and no point of a curve

    def with_shared_settings(self, others: Iterable["Analysis"]) -> Self:
        """This analysis, with any settings that it shares with the other chosen analyses taken from those."""
        return self

    # The models that it applies to

    def suits(self, subject: Subject) -> bool:
        """Whether the model was trained on the kind of data that this analysis `reads`."""
        return ("a task" if subject.task else "text") in self.reads

    def why_not_applicable(self, subject: Subject) -> str | None:
        """Any reason of this analysis's own that it cannot be made of a model."""
        return None

    def obstacle(self, subject: Subject) -> str | None:
        """The reason that this analysis cannot be made of a model, or None."""
        if not self.suits(subject):
            other = "analysis=task" if subject.task else "another analysis, such as loss"
            return f"This analysis is for models that were trained on {self.reads[0]}. Choose {other}."
        if self.needs_corpus and not subject.has_corpus:
            return "A pretrained model needs text to be measured on. Add corpus=<name>."
        return self.why_not_applicable(subject)

    def applies(self, subject: Subject) -> bool:
        return not self.obstacle(subject)

    # Its numbers

    def measurements(self, subject: Subject) -> list[Measurement]:
        """What the model must be run for. The engine does that in its workers, and keeps the arrays on disk."""
        raise NotImplementedError

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        """The rows of results.csv, from `study.data`. The study has only the models that this analysis applies to."""
        raise NotImplementedError

    def compares(self, quantity: str) -> bool:
        """Whether a quantity gets a contrast under `compare=`, and if it is a gap, a slope under `trend=`."""
        return quantity in (*self.main, *BETTER) or bool(re.fullmatch(self.compared, quantity))

    def margin_of(self, quantity: str, margins: Margins) -> float:
        """The difference in a quantity below which two models are equivalent. Most quantities have none."""
        return margins.loss if self.unit_of(quantity) == NATS else 0

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        """The variant's row less the baseline's. `arms` are the groups of both in turn, at the seeds that all have."""
        shared = ([run.seed in arms[0].seeds for run in row.groups[0].subjects] for row in (variant, baseline))
        estimate = difference(variant.estimate, baseline.estimate, *shared)
        return ResultRow(arms[0], variant.quantity, estimate, variant.x)

    def asks(self, rows: pd.DataFrame) -> Sequence[Question]:
        """The `questions`. A user's analysis knows them only from its rows."""
        return self.questions

    def main_quantities(self, rows: pd.DataFrame) -> Sequence[str]:
        """The `main` quantities. A user's analysis knows them only from its rows."""
        return self.main

    # How the numbers are shown

    def title_of(self, quantity: str) -> str:
        if quantity in self.titles:
            return self.titles[quantity]
        openings = {"_contrast": "difference in ", "_slope": "slope of the ", "_gap": "gap in ", "_difference": ""}
        for ending, opening in openings.items():
            if quantity.endswith(ending):
                return opening + self.title_of(quantity.removesuffix(ending))
        return quantity.replace("_", " ")

    def unit_of(self, quantity: str) -> str:
        return next((unit for pattern, unit in self.units.items() if re.match(pattern, quantity)), "")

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
        known = subject.corpus.info.segment_axes
        known += [axis for axis in subject.axes if subject.sees(axis) and axis not in (*known, "token")]
        if self.axis not in known:
            return f"Neither the model nor the corpus has segments of '{self.axis}'. Choices: {', '.join(known)}."
        return None


class WindowValues(PerDocument):
    """The total and the count of each number that a user's function returns for a document's windows."""

    plugin: str  # as JSON, since a measurement must be hashable
    source: str  # a hash of the function's code, so that an edit measures again

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        plugin = Plugin.model_validate_json(self.plugin)
        function = plugin.load()
        totals: dict[str, tuple[float, int]] = {}
        for window in subject.windows_of(document.load(), document.name):
            values = function(subject, window)
            if not isinstance(values, Mapping):
                raise HropeError(f"{plugin.target} must return a dict of numbers, not {type(values).__name__}.")
            for name, value in values.items():
                total, count = totals.get(name, (0.0, 0))
                totals[name] = total + float(value), count + 1
        return {"totals": np.array(json.dumps(totals))}  # as JSON, since documents may differ in the names they have


class UserAnalysis(Analysis):
    """A user's function of a model and a window, which returns named numbers.

    Each number is averaged over the windows that have it, and is judged against zero and against the control's.
    """

    reads = ("text", "a task")
    compared = ".*"

    plugin: Plugin  # the function, and its keyword arguments

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [WindowValues(plugin=self.plugin.model_dump_json(), source=self.plugin.source_digest())]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        totals = {
            subject: list(map(json.loads, study.data(subject, *self.measurements(subject))["totals"]))
            for group in study.groups
            for subject in group.subjects
        }

        def terms(name: str, subject: Subject) -> list[Term]:
            return [Term(*np.array([document.get(name, (0, 0)) for document in totals[subject]]).T)]

        for name in dict.fromkeys(name for documents in totals.values() for document in documents for name in document):
            yield from mean_and_gap_rows(study, name, partial(terms, name))

    def asks(self, rows: pd.DataFrame) -> Sequence[Question]:
        return [
            Question(f"Does {self.title_of(name)} differ from {other}?", re.escape(name + ending), "either side")
            for name in self.main_quantities(rows[rows["control"] == ""])
            for ending, other in (("", "zero"), ("_gap", "the control's"))
        ]

    def main_quantities(self, rows: pd.DataFrame) -> Sequence[str]:
        return list(rows.query("baseline == '' and quantity != ''")["quantity"].unique())
