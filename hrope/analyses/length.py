"""What happens to the loss beyond the training context, with and without interpolation?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from data_modules.heldout import HeldOutDocument
from hrope.core.settings import Count
from hrope.evaluation.analysis import NATS, Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.plots import ReportFigure, quantity_figure
from hrope.evaluation.rows import Flag, ResultRow, Terms, caveat, gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import gap_question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

BEYOND_TABLE = Flag("beyond_table", "a learned table has no such position without interpolation")
TOO_SHORT = caveat("too_short", "no held-out document is long enough")
_BINS_PER_CONTEXT = 4


def interpolated(subject: Subject, coords: Tensor) -> Tensor:
    """Shrink the coordinates that grow with a text, so that it spans what a training window would."""
    settings, scale = subject.description.settings, min(1.0, (subject.context - 1) / (len(coords) - 1))

    def grows(axis: str) -> bool:
        restarts = axis in ("sentence", "token") and settings.get("model.indexing") == "nested"
        return not restarts or settings.get(f"model.axes.{axis}.rule") == "reading_order"

    return coords * torch.tensor([scale if grows(axis) else 1.0 for axis in subject.axes])


class LossByPosition(PerDocument):
    """The loss in bins of position. Only documents that fill the whole length count, so every bin sees the same."""

    factor: int

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        length, bins = self.factor * subject.context, self.factor * _BINS_PER_CONTEXT
        sums, counts = np.zeros((2, 2, bins))
        text = document.split.document(document.index, length)
        if len(text) == length:
            window, plain = subject.window(text, document.name, 0, length), subject.position_limit or length
            inputs = (
                (window.tokens[:plain], window.coords[:plain]),
                (window.tokens, interpolated(subject, window.coords)),
            )
            for row, (tokens, coords) in enumerate(inputs):
                place = np.arange(1, len(tokens)) * bins // length
                sums[row] = np.bincount(place, subject.token_losses(tokens, coords).cpu().numpy(), bins)
                counts[row] = np.bincount(place, minlength=bins)
        return {"sums": sums, "counts": counts}


class Length(Analysis):
    name = "length"
    title = "What happens beyond the training length?"
    questions = (
        gap_question("Beyond the training length, is the loss below the control's?", "loss_beyond", "below"),
        gap_question("With interpolation, is that loss below the control's?", "loss_beyond_interpolated", "below"),
    )
    titles = {"loss_beyond": "loss on longer text", "loss_beyond_interpolated": "interpolated loss"}
    units, table, main, compared = {"": NATS}, tuple(titles), ("loss_beyond",), "loss_beyond.*_gap"
    terms = {"Interpolation": "The coordinates are shrunk, so that a long text spans what a training window did."}

    factor: Count = 4  # the length that is measured, in training contexts

    def why_not_applicable(self, subject: Subject) -> str | None:
        unknown = None if subject.training_context else "The context that this model was trained on is not known."
        return super().why_not_applicable(subject) or unknown

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [LossByPosition(factor=self.factor)]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(row: int, place: int, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, row, place], data["counts"][:, row, place])]

        for group, row, place in product(groups, range(2), range(self.factor * _BINS_PER_CONTEXT)):
            end = (place + 1) * group.first.context / _BINS_PER_CONTEXT
            rows = mean_rows(study, [group], ("loss", "loss_interpolated")[row], partial(terms, row, place), x=end)
            yield from explain_missing(rows, positions=end * (row == 0))

        def beyond(row: int, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(*(data[key][:, row, _BINS_PER_CONTEXT:].sum(axis=1) for key in ("sums", "counts")))]

        for row, quantity in enumerate(("loss_beyond", "loss_beyond_interpolated")):
            yield from overall_rows(study, groups, pairs, quantity, partial(beyond, row), needs_positions=row == 0)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        caption = "Loss by position, out to a multiple of the training length."
        labels = "position (end of bin)", {"loss": "loss, nats a token", "loss_interpolated": "loss with interpolation"}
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
        if any(positions > (group.first.position_limit or np.inf) for group in row.groups):
            row = replace(row, estimate=row.estimate.blank(), status="not_applicable", flags=(BEYOND_TABLE,))
        yield row if row.estimate.n_documents or row.status else replace(row, flags=(TOO_SHORT,))


def training_lengths(groups: list[Group], less: int = 0) -> set[tuple[str, int]]:
    """By corpus, where to mark the training lengths on an axis that leaves out `less` tokens of a text."""
    return {(group.corpus, group.first.training_context - less) for group in groups if group.first.training_context}
