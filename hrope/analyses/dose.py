"""How does the attention across one boundary change as its displacement is set to 0, 1, 2, ...?"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from pydantic import PositiveInt

from data_modules.heldout import HeldOutDocument
from hrope.analyses.boundaries import Editor, choose_sites
from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement, PerDocument, windows_of
from hrope.analyses.rows import Row, mean_rows
from hrope.analyses.study import AxisAnalysis, Study
from hrope.analyses.subject import Subject
from hrope.stats.means import Term


class DoseResponse(PerDocument):
    axis: str
    boundaries: int
    displacements: int
    windows: int | None

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        doses = list(range(self.displacements + 1))
        sums, count = np.zeros(len(doses)), 0
        for window in islice(windows_of(subject, document.load(), document.name), self.windows):
            for site in choose_sites(subject, window, self.axis, "merge", self.boundaries):
                count += 1
                if subject.sees(self.axis):
                    editor = Editor(subject, window, self.axis, site.stop)
                    editor.prepare(site.at)
                    means = torch.cat([site.across(batch) for batch in editor.log_attention(site.at, doses)])
                    sums += (means - means[0]).cpu().numpy()
        return {"sums": sums, "count": np.array(count)}


class Dose(AxisAnalysis):
    name = "dose"

    boundaries: PositiveInt = 1
    displacements: PositiveInt = 12
    windows: PositiveInt | None = 1

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [DoseResponse(**self.model_dump())]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        def terms(dose: int, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, dose], data["count"])]

        for dose in range(self.displacements + 1):
            yield from mean_rows(study, groups, "dose", partial(terms, dose), x=dose)
