"""The base class of the analyses. An analysis measures, summarises, and then shows what it has found."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, Self

from hrope.core.settings import Settings
from hrope.evaluation.findings import Answer, Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.plots import ReportFigure
from hrope.evaluation.rows import ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table
from hrope.model.subject import Subject
from hrope.stats.intervals import difference


class Analysis(Settings):
    """One question about the models. Its fields are the keys under `analysis.<name>`."""

    name: ClassVar[str]
    # Its quantities in what all analyses share: by column in the table of gaps, by title in the figure of effects.
    gaps: ClassVar[dict[str, str]] = {}
    effects: ClassVar[dict[str, str]] = {}
    main: ClassVar[dict[str, str]] = {}  # by title, the few that are shown under `compare=` and against the step
    terms: ClassVar[dict[str, str]] = {}  # the words of its verdicts and figures that a newcomer needs explained
    changes_with_training: ClassVar[bool] = True

    def with_shared_settings(self, others: Iterable["Analysis"]) -> Self:
        """This analysis, having taken from the other chosen ones any settings that it shares with them."""
        return self

    def why_not_applicable(self, subject: Subject) -> str | None:
        """The reason that this analysis cannot be made of a model, or None. Most analyses need text."""
        return None if subject.has_corpus else "A pretrained model needs text to be measured on. Add corpus=<name>."

    def measurements(self, subject: Subject) -> list[Measurement]:
        """What the model must be run for. The engine does that in its workers, and keeps the arrays on disk."""
        raise NotImplementedError

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        """The rows of results.csv, from `study.data`, for the groups and pairs that this analysis applies to."""
        raise NotImplementedError

    def headlines(self, findings: Findings) -> Mapping[str, str]:
        return self.main

    def compares(self, quantity: str) -> bool:
        """Whether `compare=` gives a contrast of this quantity."""
        return quantity in self.main | self.gaps | self.effects

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        """The first row less the second. `arms` are the groups of both in turn, at the seeds that all have."""
        seeds = arms[0].seeds
        columns = ([s.seed in seeds for s in row.groups[0].subjects] for row in (variant, baseline))
        return ResultRow(arms[0], variant.quantity, difference(variant.estimate, baseline.estimate, *columns))

    def summary(self, findings: Findings) -> Iterable[str]:
        """Sentences for the report's opening."""
        return ()

    def answers(self, findings: Findings) -> Iterable[Answer]:
        return ()

    def figures(self, findings: Findings) -> Iterable[ReportFigure]:
        return ()

    def tables(self, findings: Findings) -> Iterable[Table]:
        return [findings.listing()]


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
