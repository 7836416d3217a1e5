"""What happens to the loss beyond the training context, as the model is and with its positions stretched?"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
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
from hrope.evaluation.reach import attempt, without_faulty
from hrope.evaluation.rows import Flag, ResultRow, Terms, caveat, gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import gap_question
from hrope.model.subject import Subject
from hrope.runs.run import Run
from hrope.stats.intervals import Estimate, Term

NOT_STRETCHED = Flag("not_stretched", "its encoding does not allow {}")
TOO_SHORT = caveat("too_short", "no held-out document is long enough")
_BINS_PER_CONTEXT = 4

Reading = tuple[Tensor, Scaling | None]  # the coordinates that a model is fed, and any scaling of its frequencies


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

    def readings(self, subject: Subject, window: Window) -> Iterator[Reading]:
        """One for each row of the arrays: as the model is, and with interpolation."""
        yield window.coords, None
        if subject.traits.interpolates:
            yield interpolated(subject, window.coords), None

    def losses(self, subject: Subject, tokens: Tensor, reading: Reading, stop: int) -> tuple[Tensor, int]:
        """The losses of the first `stop` tokens, and any fault."""
        coords, scaling = reading

        def compute(model: Subject) -> Tensor:
            with _scaled(model, scaling, self.factor) if scaling else nullcontext():
                return model.token_losses(tokens[:stop], coords[:stop])

        return attempt(subject, stop, compute)

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        length, bins = self.factor * subject.context, self.factor * _BINS_PER_CONTEXT
        sums, counts, faults = np.zeros((3, 2, bins))
        text = document.split.document(document.index, length)
        if len(text) == length:
            window, place = subject.window(text, document.name, 0, length), np.arange(length) * bins // length
            for row, reading in enumerate(self.readings(subject, window)):
                for last in reversed(range(bins)):  # drop bins from the end until the model takes the text
                    stop = int((place <= last).sum())
                    losses, faults[row, last] = self.losses(subject, window.tokens, reading, stop)
                    if not faults[row, last]:
                        sums[row] = np.bincount(place[1:stop], losses.cpu().numpy(), bins)
                        counts[row] = np.bincount(place[1:stop], None, bins)
                        break
        return {"sums": sums, "counts": counts, "faults": faults}


class ScaledLossByPosition(LossByPosition):
    """Its two rows are under NTK-aware scaling and under YaRN."""

    def readings(self, subject: Subject, window: Window) -> Iterator[Reading]:
        return ((window.coords, scaling) for scaling in get_args(Scaling))


def _scaled(run: Subject, scaling: Scaling, factor: int) -> AbstractContextManager[None]:
    assert isinstance(run, Run)
    spans = {axis: run.context * run.labeller.density(axis) for axis in growing_axes(run)}
    return extended(map(run.model.encoding, range(run.attention_shape[0])), scaling, factor, spans)


# By the ending of its quantities, each way to read a longer text: its measurement, its row there, and its name.
_WAYS = {
    "": (LossByPosition, 0, "unchanged positions"),
    "_interpolated": (LossByPosition, 1, "interpolation"),
    "_ntk": (ScaledLossByPosition, 0, "NTK scaling"),
    "_yarn": (ScaledLossByPosition, 1, "YaRN"),
}


def _allows(subject: Subject, way: str) -> bool:
    return {"": True, "_interpolated": subject.traits.interpolates}.get(way, subject.traits.is_scalable)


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

        def fault(way: str, bins: slice, subject: Subject) -> int:
            kind, row, _ = _WAYS[way]
            return int(study.data(subject, kind(factor=self.factor))["faults"][:, row, bins].max(initial=0))

        for way in _WAYS:
            able = [group for group in groups if _allows(group.first, way)]
            for group, place in product(able, range(self.factor * _BINS_PER_CONTEXT)):
                end, in_bin = (place + 1) * group.first.context / _BINS_PER_CONTEXT, slice(place, place + 1)
                rows = mean_rows(study, [group], f"loss{way}", partial(terms, way, in_bin), x=end)
                yield from explain_missing(study, rows, partial(fault, way, in_bin))
            both = [pair for pair in pairs if _allows(pair.model.first, way) and _allows(pair.control.first, way)]
            beyond = slice(_BINS_PER_CONTEXT, None)
            rows = overall_rows(study, able, both, f"loss_beyond{way}", partial(terms, way, beyond))
            yield from explain_missing(study, rows, partial(fault, way, beyond))
            for group in (group for group in groups if group not in able):
                flags = (NOT_STRETCHED(_WAYS[way][2]),)
                yield ResultRow(group, f"loss_beyond{way}", Estimate(), status="not_applicable", flags=flags)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        caption = "Loss by position, out to a multiple of the training length."
        labels = "position (end of bin)", {f"loss{way}": f"loss with {name}" for way, (*_, name) in _WAYS.items()}
        marks = training_lengths(findings.groups)
        return quantity_figure("length", caption, findings.pooled(), findings.palette, *labels, training_lengths=marks)


def overall_rows(
    study: Study, groups: list[Group], pairs: list[Pair], quantity: str, terms: Terms
) -> Iterator[ResultRow]:
    """One number for each group, and its gap for each pair."""
    yield from mean_rows(study, groups, quantity, terms)
    yield from gap_rows(study, pairs, f"{quantity}_gap", terms)


def explain_missing(study: Study, rows: Iterable[ResultRow], fault_of: Callable[[Subject], int]) -> Iterator[ResultRow]:
    """Say where a model has a fault, or no document is long enough."""
    for row in without_faulty(study, rows, fault_of):
        yield row if row.estimate.n_documents or row.status else replace(row, flags=(TOO_SHORT,))


def training_lengths(groups: list[Group], less: int = 0) -> set[tuple[str, int]]:
    """By corpus, where to mark the training lengths on an axis that leaves out `less` tokens of a text."""
    return {(group.corpus, group.first.training_context - less) for group in groups if group.first.training_context}
