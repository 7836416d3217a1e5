"""How does the attention across one boundary change as its displacement is set to 0, 1, 2, ...?"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt

from hrope.core.settings import Count
from hrope.evaluation.analysis import AxisAnalysis
from hrope.evaluation.attention import FromPass, Seen
from hrope.evaluation.boundaries import Editor, choose_sites
from hrope.evaluation.findings import Answer, Findings, answer, sign, verdict_by_sign
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.plots import ReportFigure, curves_by_corpus
from hrope.evaluation.rows import ResultRow, mark_without_axis, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import estimate
from hrope.model.subject import Subject
from hrope.stats.intervals import Term


class DoseResponse(FromPass):
    axis: str
    boundaries: int
    displacements: int
    windows: int | None

    def reads(self, number: int) -> bool:
        return self.windows is None or number < self.windows

    def needs(self, subject: Subject) -> Literal["prefix"] | None:
        return "prefix" if subject.sees(self.axis) else None

    def zeros(self, subject: Subject) -> Arrays:
        return {"sums": np.zeros(self.displacements + 1), "count": np.array(0)}

    def read(self, subject: Subject, seen: Seen) -> Arrays:
        doses, sums = list(range(self.displacements + 1)), np.zeros(self.displacements + 1)
        sites = choose_sites(subject, seen.window, self.axis, "merge", self.boundaries)
        for site in sites if subject.sees(self.axis) else ():
            editor = Editor(subject, seen.window, self.axis, seen.prefix, site.stop)
            means = torch.cat([site.across(batch) for batch in editor.log_attention(site.at, doses)])
            sums += (means - means[0]).cpu().numpy()
        return {"sums": sums, "count": np.array(len(sites))}


class Dose(AxisAnalysis):
    name = "dose"
    terms = {"Dose": "The displacement across one boundary is set to 0, 1, 2 and so on, and the words stay."}

    boundaries: PositiveInt = 1  # that are edited in each window
    displacements: Count = 12  # the largest that is set
    windows: PositiveInt | None = 1  # of each document; None: all that max_windows allows

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [DoseResponse(**self.model_dump())]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(dose: int, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, dose], data["count"])]

        for dose in range(self.displacements + 1):
            yield from mark_without_axis(mean_rows(study, groups, "dose", partial(terms, dose), x=dose), self.axis)

    def answers(self, findings: Findings) -> Iterator[Answer]:
        for _, curve in findings.pooled("dose").groupby(["corpus", "model"], sort=False):
            if curve["value"].notna().any():
                row = min(curve[curve["x"] > 0].itertuples(), key=lambda row: row.value)
                rivals = ", ".join(f"{r.x:g}" for r in curve.itertuples() if r.x != row.x and r.ci_low <= row.ci_high)
                overlap = f"; the intervals at {rivals} overlap that one" if rivals and sign(row) < 0 else ""
                verdicts = f"Yes, most at a displacement of {row.x:g}.", "No, every displacement raises it."
                evidence = f"The lowest change from displacement 0 is {estimate(row)}{overlap}"
                question = "Does displacement alone lower attention, on the same pairs of tokens?"
                yield answer(question, row, verdict_by_sign(row, *verdicts), evidence)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        if len(rows := findings.plotted("dose")):
            labels = f"{self.axis} displacement, as set", "change of log attention"
            caption = "The same pairs of tokens across one boundary, with only the displacement changed."
            yield ReportFigure("dose", caption, curves_by_corpus(rows, findings.palette, *labels)[0])
