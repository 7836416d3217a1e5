"""How does the attention across one boundary change as its displacement is set to 0, 1, 2, ...?"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt

from hrope.core.settings import Count
from hrope.evaluation.analysis import LOG_ATTENTION, AxisAnalysis
from hrope.evaluation.attention import WindowMeasurement, WindowOutputs
from hrope.evaluation.boundaries import Editor, choose_sites
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.plots import ReportFigure, curves_by_corpus
from hrope.evaluation.rows import ResultRow, mark_without_axis, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term
from hrope.stats.within import DEPTH_RANGE


class DoseResponse(WindowMeasurement):
    axis: str
    boundaries: int
    displacements: int
    windows: int | None

    def reads(self, number: int) -> bool:
        return self.windows is None or number < self.windows

    def needs(self, subject: Subject) -> Literal["cache"] | None:
        return "cache" if subject.sees(self.axis) else None

    def zeros(self, subject: Subject) -> Arrays:
        return {"sums": np.zeros(self.displacements + 1), "count": np.array(0)}

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        doses, sums = list(range(self.displacements + 1)), np.zeros(self.displacements + 1)
        sites = choose_sites(subject, outputs.window, self.axis, "merge", self.boundaries)
        for site in sites if subject.sees(self.axis) else ():
            editor = Editor(subject, outputs.window, self.axis, outputs.cache, site.stop)
            means = torch.cat([site.across(batch) for batch in editor.log_attention(site.at, doses)])
            sums += (means - means[0]).cpu().numpy()
        return {"sums": sums, "count": np.array(len(sites))}


class Dose(AxisAnalysis):
    name = "dose"
    title = "What does the displacement alone do?"
    questions = (Question("Does displacement alone lower attention to the same tokens?", "dose_depth", "below"),)
    titles, units = {"dose_depth": "dose curve's depth"}, {"": LOG_ATTENTION}
    terms = {"Dose curve": "One boundary's displacement is set to 0, 1, 2 and so on. Its depth is the mean at 1 to 3."}

    boundaries: PositiveInt = 1  # that are edited in each window
    displacements: Count = 12  # the largest that is set
    windows: PositiveInt | None = 1  # of each document; None: all that max_windows allows

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [DoseResponse(**self.model_dump())]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(doses: slice, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, doses].mean(axis=1), data["count"])]

        for dose in range(self.displacements + 1):
            rows = mean_rows(study, groups, "dose", partial(terms, slice(dose, dose + 1)), x=dose)
            yield from mark_without_axis(rows, self.axis)
        rows = mean_rows(study, groups, "dose_depth", partial(terms, slice(1, 1 + DEPTH_RANGE)))
        yield from mark_without_axis(rows, self.axis)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        if len(rows := findings.plotted("dose")):
            labels = f"{self.axis} displacement, as set", "change of log attention"
            caption = "The same pairs of tokens across one boundary, with only the displacement changed."
            yield ReportFigure("dose", caption, curves_by_corpus(rows, findings.palette, *labels)[0])
