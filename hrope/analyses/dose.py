"""How does the attention across one boundary change as its displacement is set to 0, 1, 2, ...?"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt

from hrope.core.settings import Count
from hrope.evaluation.analysis import LOG_ATTENTION, AxisAnalysis
from hrope.evaluation.attention import WindowMeasurement, WindowOutputs, visible_change
from hrope.evaluation.boundaries import Editor, choose_sites
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.plots import ReportFigure, curves_by_corpus
from hrope.evaluation.rows import ResultRow, mark_without_axis, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term, divide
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
        return dict.fromkeys(("sums", "counts"), np.zeros(self.displacements + 1))

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        doses = list(range(self.displacements + 1))
        sums, counts = np.zeros((2, len(doses)))
        sites = choose_sites(subject, outputs.window, self.axis, "merge", self.boundaries)
        if not subject.sees(self.axis):
            return {"sums": sums, "counts": counts + len(sites)}
        for site in sites:
            editor = Editor(subject, outputs.window, self.axis, outputs.cache, site.stop)
            boxes = torch.cat([site.box(batch) for batch in editor.log_attention(site.at, doses)])
            change, visible = visible_change(boxes, boxes[0]).sum(dim=(-2, -1)).cpu().numpy()
            sums += divide(change, visible, 0)
            counts += visible > 0
        return {"sums": sums, "counts": counts}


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
        def terms(doses: range, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, dose], data["counts"][:, dose], 1 / len(doses)) for dose in doses]

        for dose in range(self.displacements + 1):
            rows = mean_rows(study, groups, "dose", partial(terms, range(dose, dose + 1)), x=dose)
            yield from mark_without_axis(rows, self.axis)
        rows = mean_rows(study, groups, "dose_depth", partial(terms, range(1, 1 + DEPTH_RANGE)))
        yield from mark_without_axis(rows, self.axis)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        if len(rows := findings.plotted("dose")):
            labels = f"{self.axis} displacement, as set", "change of log attention"
            caption = "The same pairs of tokens across one boundary, with only the displacement changed."
            yield ReportFigure("dose", caption, curves_by_corpus(rows, findings.palette, *labels)[0])
