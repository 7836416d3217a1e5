"""What do a fake merge and a fake split do to the attention across that boundary?"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from data_modules.heldout import HeldOutDocument, Window
from hrope.analyses.attention import log_mean_attention
from hrope.analyses.boundaries import Editor, Site, choose_sites
from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement, PerDocument, Sample, windows_of
from hrope.analyses.rows import Row, gap_rows, mean_rows
from hrope.analyses.study import AxisAnalysis, Exhibit, Study
from hrope.analyses.subject import Subject
from hrope.positions.edits import DISPLACEMENT_AFTER
from hrope.stats.means import Term

FORMS = ("", "_anchored", "_residual")
_PASSAGE_TOKENS = 48


def effects(change: Tensor, site: Site) -> list[float]:
    """Raw, anchored and residual, from the change of a(i, j) in all rows from `site.at` to the window's end."""
    raw, length = site.across(change).item(), change.shape[1]
    # Least squares is linear, so the change of the line is the line of the change, which is 0 in earlier rows.
    pairs = length * (length - 1) / 2
    mean_distance = (length + 1) / 3
    variance = (length + 1) * (length - 2) / 18
    change = change.tril(site.at - 1)
    by_query, by_key = change.sum(dim=1).cpu().double(), change.sum(dim=0).cpu().double()
    position = torch.arange(length, dtype=torch.float64)
    mean_change = by_query.sum() / pairs
    slope = ((by_query @ position[site.at :] - by_key @ position) / pairs - mean_change * mean_distance) / variance
    line = mean_change + slope * ((site.stop - site.start) / 2 - mean_distance)
    return [raw, raw - site.within(change).item(), raw - line.item()]


class EditEffects(PerDocument):
    axis: str
    boundaries: int

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        sums = {kind: np.zeros(len(FORMS)) for kind in DISPLACEMENT_AFTER}
        counts = dict.fromkeys(DISPLACEMENT_AFTER, 0)
        for window in windows_of(subject, document.load(), document.name):
            edits = [
                (kind, s) for kind in counts for s in choose_sites(subject, window, self.axis, kind, self.boundaries)
            ]
            for kind, _ in edits:
                counts[kind] += 1
            if not edits or not subject.sees(self.axis):  # then no edit reaches the model, and each effect is 0
                continue
            editor = Editor(subject, window, self.axis)
            before = log_mean_attention(editor.unedited())[0]
            for kind, site in edits:
                (after,) = editor.log_attention(site.at, [DISPLACEMENT_AFTER[kind]])
                sums[kind] += effects(after[0] - before[site.at :], site)
        return sums | {f"{kind}_count": np.array(count) for kind, count in counts.items()}


class Passage(Measurement):
    """The first boundary that can be merged, with a(i, j) around it before and after."""

    axis: str

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        def first_passage() -> Arrays:
            for document in sample.documents(subject):
                for window in windows_of(subject, document.load(), document.name):
                    for site in choose_sites(subject, window, self.axis, "merge", 1):
                        return self._measure(subject, window, site)
            return {}

        return [first_passage]

    def _measure(self, subject: Subject, window: Window, site: Site) -> Arrays:
        start, stop = max(site.start, site.at - _PASSAGE_TOKENS), min(site.stop, site.at + _PASSAGE_TOKENS)
        editor = Editor(subject, window, self.axis, stop)
        before = log_mean_attention(editor.unedited())[0]
        after = torch.cat((before[: site.at], next(editor.log_attention(site.at, [0]))[0]))
        return {
            "before": before[start:, start:].cpu().numpy(),
            "after": after[start:, start:].cpu().numpy(),
            "at": np.array([site.at - start]),
            "text": np.array([subject.decode(window.tokens[a:b]) for a, b in ((start, site.at), (site.at, stop))]),
        }


class Interventions(AxisAnalysis):
    name = "interventions"

    boundaries: PositiveInt = 1

    def measurements(self, subject: Subject) -> list[Measurement]:
        passage = [Passage(axis=self.axis)] if subject.sees(self.axis) else []
        return [EditEffects(axis=self.axis, boundaries=self.boundaries), *passage]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        def terms(kind: str, form: int, subject: Subject) -> list[Term]:
            data = study.data(subject, self.measurements(subject)[0])
            return [Term(data[kind][:, form], data[f"{kind}_count"])]

        for kind in DISPLACEMENT_AFTER:
            for form, suffix in enumerate(FORMS):
                yield from mean_rows(study, groups, kind + suffix, partial(terms, kind, form))
                yield from gap_rows(study, pairs, f"{kind}{suffix}_gap", partial(terms, kind, form))

    def exhibits(self, study: Study, groups: list[Group]) -> Iterator[Exhibit]:
        for group in groups:
            if group.first.sees(self.axis) and (data := study.data(group.first, Passage(axis=self.axis))):
                yield Exhibit("passage", group.corpus, group.label, data)
                return
