"""Edits of one boundary's displacement, with the words unchanged.

`interventions` makes a fake merge and a fake split, and `dose` sets the displacement to 0, 1, 2 and so on. Both
measure the change of a(i, j), the log of the mean attention, over the pairs of tokens across that boundary.
"""

import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from data_modules.heldout import Window
from hrope.analyses.common import FirstWindows, rule_of
from hrope.core.settings import Count
from hrope.evaluation.analysis import LOG_ATTENTION, AxisAnalysis, Findings
from hrope.evaluation.attention import (
    Editor,
    WindowMeasurement,
    WindowOutputs,
    choose_sites,
    is_hidden,
    log_mean_attention,
    visible_change,
)
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, panels, quantity_figure
from hrope.evaluation.rows import ResultRow, mark_without_axis, mean_and_gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.capture import KVCache
from hrope.model.edits import DISPLACEMENT_AFTER, Site
from hrope.model.subject import Subject
from hrope.stats.intervals import Term, divide
from hrope.stats.within import DEPTH_RANGE

FORMS = ("", "_anchored", "_residual")  # the endings of the quantities, in the order of `effects`
_PASSAGE_TOKENS = 48  # on each side of the boundary
_TITLES = {"": "effect of a {}", "_anchored": "anchored effect of a {}", "_true": "effect of a {} at true labels"}


def mean_change(after: Tensor, before: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean change of log attention [..., queries, keys] over the pairs that are visible both times.

    The second array says whether there is any such pair. Where there is none, the mean is 0.
    """
    change, visible = visible_change(after, before).sum(dim=(-2, -1)).cpu().numpy()
    return divide(change, visible, 0), visible > 0


def effects(after: Tensor, before: Tensor, site: Site) -> Tensor:
    """Return an edit's raw, anchored and residual effect, or nothing if no pair across the site is visible both times.

    `before` is the whole a(i, j), and `after` has the rows from `site.at` on. The raw effect is the mean change across
    the site. The anchored one subtracts the change within the later part, and the residual one subtracts the change of
    a straight line against token distance.
    """
    change, visible = visible_change(torch.cat((before[: site.at], after)), before).tril(-1)
    later_change = change[site.at :]
    later_visible = visible[site.at :]
    share = site.across(later_visible)
    if not share:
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


class Edits(WindowMeasurement):
    """A measurement that edits up to `boundaries` places in each window.

    No edit reaches a model that lacks the axis. Such a model is not run, and each of its effects is 0.
    """

    axis: str
    boundaries: int

    def needs(self, subject: Subject) -> Literal["cache"] | None:
        return "cache" if subject.sees(self.axis) else None


class EditEffects(Edits):
    """The summed `effects` of the merges and of the splits, and the number of each."""

    def zeros(self, subject: Subject) -> Arrays:
        counts = {f"{kind}_count": np.array(0) for kind in DISPLACEMENT_AFTER}
        return {kind: np.zeros(len(FORMS)) for kind in DISPLACEMENT_AFTER} | counts

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        arrays = self.zeros(subject)
        editor = Editor(subject, outputs.window, self.axis, outputs.cache)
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
    """a(i, j) around the first boundary that can be merged, before the merge and after it. Hidden pairs are NaN."""

    axis: str

    def measure_whole(self, subject: Subject, sample: Sample) -> Arrays:
        for document in sample.documents(subject):
            for window in subject.windows_of(document.load(), document.name):
                for site in choose_sites(subject, window, self.axis, "merge", 1):
                    return self._measure(subject, window, site)
        return {}

    def _measure(self, subject: Subject, window: Window, site: Site) -> Arrays:
        start = max(site.start, site.at - _PASSAGE_TOKENS)
        cache = KVCache()
        editor = Editor(subject, window, self.axis, cache, min(site.stop, site.at + _PASSAGE_TOKENS))
        before = log_mean_attention(subject.log_attention_by_layer(editor.tokens, editor.coords[None], 0, cache))[0]
        after = torch.cat((before[: site.at], next(editor.log_attention(site.at, [0]))[0]))
        both = torch.stack((before, after))[:, start:, start:]
        shown = both.masked_fill(is_hidden(both), np.nan).cpu().numpy()
        return {"before": shown[0], "after": shown[1], "at": np.array([site.at - start])}


class Interventions(AxisAnalysis):
    name = "interventions"
    title = "What do a fake merge and a fake split do?"
    questions = (
        Question("Does a fake merge raise attention across the boundary that it removes?", "merge", "above"),
        Question("Does a fake split lower attention across the boundary that it adds?", "split", "below"),
        Question("Does a merge raise attention more than in the control?", "merge_true_gap", "above", main=False),
    )
    titles = {kind + ending: words.format(kind) for kind in DISPLACEMENT_AFTER for ending, words in _TITLES.items()}
    units = {"": LOG_ATTENTION}
    table = ("merge", "split", "merge_anchored", "split_anchored")
    main = ("merge", "merge_true_gap")
    compared = "split|(merge|split)(_true)?_gap"
    effects = ("merge", "split")
    terms = {
        "Merge, split": "Two neighbouring paragraphs get one label, or one paragraph gets two, and the words stay. The "
        "effect is the change of log attention across that place. "
        "At true labels, the control is fed them too, so that both get the same edits.",
        "Anchored effect": "The effect across the edited place, less the change of attention within the paragraph "
        "after it. That removes what the softmax shifts for all of a query's keys alike.",
    }

    boundaries: PositiveInt = 1  # how many merges, and how many splits, are made in each window

    def measurements(self, subject: Subject) -> list[Measurement]:
        measurements: list[Measurement] = [self._edits(subject, False)]
        if self._takes_true_labels(subject):
            measurements.append(self._edits(subject, True))
        if subject.sees(self.axis):
            measurements.append(Passage(axis=self.axis))
        return measurements

    def _takes_true_labels(self, subject: Subject) -> bool:
        return subject.sees(self.axis) and self.axis in subject.corpus.info.segment_axes

    def _edits(self, subject: Subject, true_labels: bool) -> EditEffects:
        kind = TrueEditEffects if true_labels and rule_of(subject, self.axis) != "real" else EditEffects
        return kind(**self.model_dump())

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        for kind in DISPLACEMENT_AFTER:
            for form, ending in enumerate(FORMS):
                yield from self._rows(study, kind + ending, kind, form, true_labels=False)
            yield from self._rows(study.where(self._takes_true_labels), f"{kind}_true", kind, 0, true_labels=True)

    def _rows(self, study: Study, quantity: str, kind: str, form: int, true_labels: bool) -> Iterator[ResultRow]:
        """Give each group's mean effect of one kind of edit in one of its `FORMS`, and each pair's gap."""

        def terms(subject: Subject) -> list[Term]:
            data = study.data(subject, self._edits(subject, true_labels))
            return [Term(data[kind][:, form], data[f"{kind}_count"])]

        return mark_without_axis(mean_and_gap_rows(study, quantity, terms), self.axis)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        """Show the passage of the first model that has one."""
        for group in findings.groups:
            if group.first.sees(self.axis) and (data := findings.study.data(group.first, Passage(axis=self.axis))):
                yield _passage_figure(data, f"{group.corpus}: {group.label}")
                return


def _passage_figure(data: Arrays, title: str) -> ReportFigure:
    key_is_earlier = np.tri(len(data["before"]), k=-1)
    before, after = np.ma.masked_invalid(np.where(key_is_earlier, [data["before"], data["after"]], np.nan))
    figure, axes = panels(["before the merge", "after the merge", "after less before"], size=(3.6, 3.1))
    low, high = np.quantile(before.compressed(), [0.01, 0.99])
    for ax, values in zip(axes, (before, after), strict=False):
        image = ax.imshow(values, cmap="cividis", vmin=low, vmax=high)
    figure.colorbar(image, ax=axes[:2], label="log attention", shrink=0.85)
    limit = float(np.abs(after - before).max()) or 1.0
    image = axes[2].imshow(after - before, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, ax=axes[2], label="change", shrink=0.85)
    edge = data["at"][0] - 0.5
    for ax in axes:
        ax.plot([-0.5, edge, edge], [edge, edge, len(before) - 0.5], color="black", linewidth=0.8)
        ax.set(xlabel="key token", ylabel="query token")
    figure.suptitle(textwrap.shorten(title, 140))
    return ReportFigure("passage", "One passage. The box holds the pairs across the boundary that is merged.", figure)


class DoseResponse(Edits, FirstWindows):
    """At each displacement up to `displacements`, the summed change from displacement 0 and the number of edits."""

    displacements: int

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
            change, is_visible = mean_change(boxes, boxes[0])
            sums += change
            counts += is_visible
        return {"sums": sums, "counts": counts}


class Dose(AxisAnalysis):
    name = "dose"
    title = "What does the displacement alone do?"
    questions = (Question("Does displacement alone lower attention to the same tokens?", "dose_depth", "below"),)
    titles = {"dose_depth": "dose curve's depth"}
    units = {"": LOG_ATTENTION}
    terms = {"Dose curve": "One boundary's displacement is set to 0, 1, 2 and so on. Its depth is the mean at 1 to 3."}

    boundaries: PositiveInt = 1  # that are edited in each window
    displacements: Count = 12  # the largest that is set
    windows: PositiveInt | None = 1  # of each document; None: all that max_windows allows

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [DoseResponse(**self.model_dump())]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        def terms(doses: Sequence[int], subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, dose], data["counts"][:, dose], 1 / len(doses)) for dose in doses]

        rows: list[ResultRow] = []
        for dose in range(self.displacements + 1):
            rows += mean_rows(study, "dose", partial(terms, [dose]), dose)
        rows += mean_rows(study, "dose_depth", partial(terms, range(1, 1 + DEPTH_RANGE)))
        return mark_without_axis(rows, self.axis)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        return quantity_figure(
            "dose",
            "The same pairs of tokens across one boundary, with only the displacement changed.",
            findings.plotted(),
            findings.palette,
            "displacement, as set",
            {"dose": "change of log attention"},
        )
