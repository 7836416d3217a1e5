"""What happens to the loss beyond the training context, as the model is and with its positions stretched?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from data_modules.heldout import HeldOutDocument, Window
from hrope.core.settings import Count
from hrope.encodings.extension import Scaling, extended
from hrope.evaluation.analysis import NATS, Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.plots import ReportFigure, quantity_figure
from hrope.evaluation.rows import Flag, ResultRow, Terms, caveat, gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import gap_question
from hrope.model.subject import Subject
from hrope.runs.run import Run
from hrope.stats.intervals import Estimate, Term

BEYOND_TABLE = Flag("beyond_table", "the encoding has no such position without interpolation")
NOT_STRETCHED = Flag("not_stretched", "its encoding does not allow {}")
TOO_SHORT = caveat("too_short", "no held-out document is long enough")
_BINS_PER_CONTEXT = 4


def growing_axes(subject: Subject) -> list[str]:
    """The axes whose coordinates grow with a text. A nested index restarts instead."""
    settings = subject.description.settings
    nested = ("sentence", "token") if settings.get("model.indexing") == "nested" else ()
    return [a for a in subject.axes if a not in nested or settings.get(f"model.axes.{a}.rule") == "reading_order"]


def interpolated(subject: Subject, coords: Tensor) -> Tensor:
    """Shrink the growing coordinates that may be fractions, so that a text spans what a training window would."""
    scale = min(1.0, (subject.context - 1) / (len(coords) - 1))
    shrunk = {*growing_axes(subject)} & {*subject.traits.continuous_axes}
    return coords * torch.tensor([scale if axis in shrunk else 1.0 for axis in subject.axes])


class LossByPosition(PerDocument):
    """The loss in bins of position. Only documents that fill the whole length count, so every bin sees the same."""

    factor: int

    def losses(self, subject: Subject, window: Window) -> Iterator[Tensor]:
        """One for each row of the arrays: as the model is, and with interpolation."""
        plain = subject.traits.position_limit
        yield subject.token_losses(window.tokens[:plain], window.coords[:plain])
        if subject.traits.interpolates:
            yield subject.token_losses(window.tokens, interpolated(subject, window.coords))

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        length, bins = self.factor * subject.context, self.factor * _BINS_PER_CONTEXT
        sums, counts = np.zeros((2, 2, bins))
        text = document.split.document(document.index, length)
        if len(text) == length:
            for row, losses in enumerate(self.losses(subject, subject.window(text, document.name, 0, length))):
                place = np.arange(1, len(losses) + 1) * bins // length
                sums[row], counts[row] = np.bincount(place, losses.cpu().numpy(), bins), np.bincount(place, None, bins)
        return {"sums": sums, "counts": counts}


class ScaledLossByPosition(LossByPosition):
    """Its two rows are under NTK-aware scaling and under YaRN."""

    def losses(self, subject: Subject, window: Window) -> Iterator[Tensor]:
        assert isinstance(subject, Run)
        spans = {axis: subject.context * subject.labeller.density(axis) for axis in growing_axes(subject)}
        encodings = [subject.model.encoding(layer) for layer in range(subject.attention_shape[0])]
        for scaling in get_args(Scaling):
            with extended(encodings, scaling, self.factor, spans):
                losses = subject.token_losses(window.tokens, window.coords)
            yield losses


# By the ending of its quantities, each way to read a longer text: its measurement, its row there, and its name.
_WAYS = {
    "": (LossByPosition, 0, "unchanged positions"),
    "_interpolated": (LossByPosition, 1, "interpolation"),
    "_ntk": (ScaledLossByPosition, 0, "NTK scaling"),
    "_yarn": (ScaledLossByPosition, 1, "YaRN"),
}


def _allows(subject: Subject, way: str) -> bool:
    traits = subject.traits
    scalable = traits.is_scalable and not traits.position_limit
    return {"": True, "_interpolated": traits.interpolates}.get(way, scalable)


class Length(Analysis):
    name = "length"
    title = "What happens beyond the training length?"
    questions = (
        gap_question("Beyond the training length, is the loss below the control's?", "loss_beyond", "below"),
        *(
            gap_question(f"With {name}, is that loss below the control's?", f"loss_beyond{way}", "below")
            for way, (*_, name) in list(_WAYS.items())[1:]
        ),
    )
    titles = {f"loss_beyond{way}": f"loss with {name}" for way, (*_, name) in _WAYS.items()}
    units, table, main, compared = {"": NATS}, tuple(titles), ("loss_beyond",), "loss_beyond.*_gap"
    terms = {
        "Interpolation": "The coordinates are shrunk, so that a long text spans what a training window did.",
        "NTK scaling, YaRN": "The slow rotary frequencies are lowered instead, and the fast ones stay as they are.",
    }

    factor: Count = 4  # the length that is measured, in training contexts

    def why_not_applicable(self, subject: Subject) -> str | None:
        unknown = None if subject.training_context else "The context that this model was trained on is not known."
        return super().why_not_applicable(subject) or unknown

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [kind(factor=self.factor) for way, (kind, row, _) in _WAYS.items() if row == 0 and _allows(subject, way)]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(way: str, bins: slice, subject: Subject) -> list[Term]:
            kind, row, _ = _WAYS[way]
            data = study.data(subject, kind(factor=self.factor))
            return [Term(*(data[key][:, row, bins].sum(axis=1) for key in ("sums", "counts")))]

        for way in _WAYS:
            able = [group for group in groups if _allows(group.first, way)]
            for group, place in product(able, range(self.factor * _BINS_PER_CONTEXT)):
                end, in_bin = (place + 1) * group.first.context / _BINS_PER_CONTEXT, slice(place, place + 1)
                rows = mean_rows(study, [group], f"loss{way}", partial(terms, way, in_bin), x=end)
                yield from explain_missing(rows, positions=0 if way else end)
            both = [pair for pair in pairs if _allows(pair.model.first, way) and _allows(pair.control.first, way)]
            beyond = partial(terms, way, slice(_BINS_PER_CONTEXT, None))
            yield from overall_rows(study, able, both, f"loss_beyond{way}", beyond, needs_positions=not way)
            for group in (group for group in groups if group not in able):
                flags = (NOT_STRETCHED(_WAYS[way][2]),)
                yield ResultRow(group, f"loss_beyond{way}", Estimate(), status="not_applicable", flags=flags)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        caption = "Loss by position, out to a multiple of the training length."
        labels = "position (end of bin)", {f"loss{way}": f"loss with {name}" for way, (*_, name) in _WAYS.items()}
        marks = training_lengths(findings.groups)
        return quantity_figure("length", caption, findings.pooled(), findings.palette, *labels, training_lengths=marks)


def overall_rows(
    study: Study, groups: list[Group], pairs: list[Pair], quantity: str, terms: Terms, needs_positions: bool
) -> Iterator[ResultRow]:
    """One number for each group, and its gap for each pair. A learned table may lack the positions for it."""
    rows = *mean_rows(study, groups, quantity, terms), *gap_rows(study, pairs, f"{quantity}_gap", terms)
    return explain_missing(rows, positions=np.inf if needs_positions else 0)


def explain_missing(rows: Iterable[ResultRow], positions: float) -> Iterator[ResultRow]:
    """Say where a learned table has fewer than these positions, or no document is long enough."""
    for row in rows:
        if any(positions > (group.first.traits.position_limit or np.inf) for group in row.groups):
            row = replace(row, estimate=row.estimate.blank(), status="not_applicable", flags=(BEYOND_TABLE,))
        yield row if row.estimate.n_documents or row.status else replace(row, flags=(TOO_SHORT,))


def training_lengths(groups: list[Group], less: int = 0) -> set[tuple[str, int]]:
    """By corpus, where to mark the training lengths on an axis that leaves out `less` tokens of a text."""
    return {(group.corpus, group.first.training_context - less) for group in groups if group.first.training_context}
