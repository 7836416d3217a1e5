"""What do a fake merge and a fake split do to the attention across that boundary?"""

import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from data_modules.heldout import Window
from hrope.evaluation.analysis import LOG_ATTENTION, AxisAnalysis
from hrope.evaluation.attention import WindowMeasurement, WindowOutputs, is_hidden, log_mean_attention, visible_change
from hrope.evaluation.boundaries import Editor, choose_sites
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, panels
from hrope.evaluation.rows import ResultRow, gap_rows, mark_without_axis, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.capture import KVCache
from hrope.model.subject import Subject
from hrope.positions.edits import DISPLACEMENT_AFTER, Site
from hrope.stats.intervals import Term

FORMS = ("", "_anchored", "_residual")
_PASSAGE_TOKENS = 48
_TITLES = {"": "effect of a {}", "_anchored": "anchored effect of a {}", "_true": "effect of a {} at true labels"}


def effects(after: Tensor, before: Tensor, site: Site) -> Tensor:
    """Raw, anchored and residual, from a(i, j) before an edit, and after it in the rows from `site.at` on.

    The result is empty if no pair across the site is visible both times.
    """
    change, visible = visible_change(torch.cat((before[: site.at], after)), before).tril(-1)
    later_change, later_visible = change[site.at :], visible[site.at :]
    if not (share := site.across(later_visible)):
        return torch.empty(0)
    raw = site.across(later_change) / share
    within = site.within(later_change) / site.within(later_visible)
    # Least squares is linear, so the change of the line is the line of the change.
    position = torch.arange(len(before), device=before.device)
    distance = (position[:, None] - position) * visible
    distance -= visible * distance.sum() / visible.sum()
    slope = (change * distance).sum() / distance.square().sum()
    line = change.sum() / visible.sum() + slope * site.across(distance[site.at :]) / share
    return torch.stack((raw, raw - within, raw - line))


class EditEffects(WindowMeasurement):
    axis: str
    boundaries: int

    def needs(self, subject: Subject) -> Literal["cache"] | None:
        return "cache" if subject.sees(self.axis) else None  # then no edit reaches the model, and each effect is 0

    def zeros(self, subject: Subject) -> Arrays:
        counts = {f"{kind}_count": np.array(0) for kind in DISPLACEMENT_AFTER}
        return {kind: np.zeros(len(FORMS)) for kind in DISPLACEMENT_AFTER} | counts

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        arrays, editor = self.zeros(subject), Editor(subject, outputs.window, self.axis, outputs.cache)
        for kind, displacement in DISPLACEMENT_AFTER.items():
            for site in choose_sites(subject, outputs.window, self.axis, kind, self.boundaries):
                found = torch.zeros(len(FORMS))
                if subject.sees(self.axis):
                    (after,) = editor.log_attention(site.at, [displacement])
                    found = effects(after[0], outputs.log_attention, site)
                if len(found):
                    arrays[kind] += found.cpu().numpy()
                    arrays[f"{kind}_count"] += 1
        return arrays


class TrueEditEffects(EditEffects):
    """With the true labels fed, a control gets the very windows, coordinates and edits that its model gets."""

    def label_rule(self) -> tuple[str, str]:
        return self.axis, "real"


class Passage(Measurement):
    """The first boundary that can be merged, with a(i, j) around it before and after."""

    axis: str

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        def first_passage() -> Arrays:
            for document in sample.documents(subject):
                for window in subject.windows_of(document.load(), document.name):
                    for site in choose_sites(subject, window, self.axis, "merge", 1):
                        return self._measure(subject, window, site)
            return {}

        return [first_passage]

    def _measure(self, subject: Subject, window: Window, site: Site) -> Arrays:
        start, stop = max(site.start, site.at - _PASSAGE_TOKENS), min(site.stop, site.at + _PASSAGE_TOKENS)
        editor = Editor(subject, window, self.axis, cache := KVCache(), stop)
        before = log_mean_attention(subject.log_attention_by_layer(editor.tokens, editor.coords[None], 0, cache))[0]
        after = torch.cat((before[: site.at], next(editor.log_attention(site.at, [0]))[0]))
        return {
            "before": before.masked_fill(is_hidden(before), np.nan)[start:, start:].cpu().numpy(),
            "after": after.masked_fill(is_hidden(after), np.nan)[start:, start:].cpu().numpy(),
            "at": np.array([site.at - start]),
        }


class Interventions(AxisAnalysis):
    name = "interventions"
    title = "What do a fake merge and a fake split do?"
    questions = (
        Question("Does a fake merge raise attention across the boundary that it removes?", "merge", "above"),
        Question("Does a fake split lower attention across the boundary that it adds?", "split", "below"),
        Question("Does a merge raise attention more than in the control?", "merge_true_gap", "above", main=False),
    )
    titles = {kind + ending: words.format(kind) for kind in DISPLACEMENT_AFTER for ending, words in _TITLES.items()}
    units, table = {"": LOG_ATTENTION}, ("merge", "split", "merge_anchored", "split_anchored")
    main, compared, effects = ("merge", "merge_true_gap"), "split|(merge|split)(_true)?_gap", ("merge", "split")
    terms = {
        "Merge, split": "Two neighbouring paragraphs get one label, or one paragraph gets two, and the words stay. The "
        "effect is the change of log attention across that place. "
        "At true labels, the control is fed them too, so that both get the same edits."
    }

    boundaries: PositiveInt = 1  # how many merges, and how many splits, are made in each window

    def measurements(self, subject: Subject) -> list[Measurement]:
        passage = [Passage(axis=self.axis)] if subject.sees(self.axis) else []
        return [self._edits(subject, False), *[self._edits(subject, True)] * self._takes_true(subject), *passage]

    def _takes_true(self, subject: Subject) -> bool:
        return subject.sees(self.axis) and self.axis in subject.corpus.info.segment_axes

    def _edits(self, subject: Subject, true: bool) -> EditEffects:
        differs = true and subject.description.settings.get(f"model.axes.{self.axis}.rule") != "real"
        return (TrueEditEffects if differs else EditEffects)(axis=self.axis, boundaries=self.boundaries)

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(kind: str, form: int, true: bool, subject: Subject) -> list[Term]:
            data = study.data(subject, self._edits(subject, true))
            return [Term(data[kind][:, form], data[f"{kind}_count"])]

        fed = [group for group in groups if self._takes_true(group.first)]
        both_fed = [
            pair for pair in pairs if self._takes_true(pair.model.first) and self._takes_true(pair.control.first)
        ]
        for kind in DISPLACEMENT_AFTER:
            for form, suffix in enumerate(FORMS):
                own = partial(terms, kind, form, False)
                rows = (
                    *mean_rows(study, groups, kind + suffix, own),
                    *gap_rows(study, pairs, f"{kind}{suffix}_gap", own),
                )
                yield from mark_without_axis(rows, self.axis)
            yield from mean_rows(study, fed, f"{kind}_true", partial(terms, kind, 0, True))
            yield from gap_rows(study, both_fed, f"{kind}_true_gap", partial(terms, kind, 0, True))

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        for group in findings.groups:
            if group.first.sees(self.axis) and (data := findings.study.data(group.first, Passage(axis=self.axis))):
                yield _passage_figure(data, f"{group.corpus}: {group.label}")
                return


def _passage_figure(data: Arrays, title: str) -> ReportFigure:
    at, future = int(data["at"][0]), np.triu(np.ones_like(data["before"], dtype=bool))
    before, after = (np.ma.array(data[key], mask=future | np.isnan(data[key])) for key in ("before", "after"))
    figure, axes = panels(["before the merge", "after the merge", "after less before"], size=(3.6, 3.1))
    low, high = np.quantile(before.compressed(), [0.01, 0.99])
    for ax, values in zip(axes, (before, after), strict=False):
        image = ax.imshow(values, cmap="cividis", vmin=low, vmax=high)
    figure.colorbar(image, ax=axes[:2], label="log attention", shrink=0.85)
    limit = float(np.abs(after - before).max()) or 1.0
    image = axes[2].imshow(after - before, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, ax=axes[2], label="change", shrink=0.85)
    for ax in axes:
        ax.plot([-0.5, at - 0.5, at - 0.5], [at - 0.5, at - 0.5, len(before) - 0.5], color="black", linewidth=0.8)
        ax.set(xlabel="key token", ylabel="query token")
    figure.suptitle(textwrap.shorten(title, 140))
    caption = "One passage. The box holds the pairs across the boundary that is merged."
    return ReportFigure("passage", caption, figure)
