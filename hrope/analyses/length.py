"""Texts beyond the training context: the loss on them (`length`), and how far back a model copies (`retrieval`).

On such a text an encoding may run out of positions or give NaN. `attempt` records that as a fault.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Annotated, ClassVar, TypeVar, get_args

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from data_modules.heldout import HeldOutDocument, Window
from data_modules.store.stream import TokenStream, join_paragraphs
from hrope.analyses.common import restarts
from hrope.core.settings import Count
from hrope.encodings.rotary import Scaling, extend, interpolation_scale
from hrope.evaluation.analysis import NATS, Analysis, Findings
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.plots import ReportFigure, quantity_figure
from hrope.evaluation.rows import Flag, ResultRow, caveat, mean_and_gap_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question, gap_question
from hrope.model.subject import Subject
from hrope.runs.run import Run
from hrope.stats.intervals import Estimate, Term

NOT_STRETCHED = Flag("not_stretched", "its encoding does not allow {}")
TOO_SHORT = caveat("too_short", "no held-out document is long enough")
_BINS_PER_CONTEXT = 4
_SCORED_SHARE = 16  # `FarContext` scores the last 1/16 of a window, whose tokens have nearly a whole context
_STRETCHES = 6  # between the two copies of a span; each is twice as long as the one before
# The ways to read a longer text, by the ending of their quantities.
_WAYS = {"": "unchanged positions", "_interpolated": "interpolation", "_ntk": "NTK scaling", "_yarn": "YaRN"}

# For one model, the sums, the counts and the faults [documents, columns] that a result is about.
Columns = Callable[[Subject], list[np.ndarray]]


AnySubject = TypeVar("AnySubject", bound=Subject)

# A measurement stores the number of a fault, or 0 for none.
NO_POSITIONS = 1
NOT_FINITE = 2
FAULTS = {
    NO_POSITIONS: Flag("no_positions", "the encoding has no positions that far"),
    NOT_FINITE: Flag("not_finite", "the model's logits are not finite that far"),
}


def attempt(subject: AnySubject, length: int, compute: Callable[[AnySubject], Tensor]) -> tuple[Tensor, int]:
    """Return what `compute` gives for a text of `length` tokens, and any fault that makes the result meaningless."""
    is_beyond = length > subject.context
    if length > (subject.traits.position_limit or length):
        return torch.empty(0), NO_POSITIONS
    if is_beyond and subject.device != "cpu" and subject.traits.indexes_a_table:
        subject = _on_the_cpu(subject)  # type: ignore[arg-type]
    try:
        result = compute(subject)
    except Exception as error:  # a user's encoding may run out in any way
        if not is_beyond or isinstance(error, MemoryError) or "memory" in str(error):
            raise
        return torch.empty(0), NO_POSITIONS
    return result, 0 if result.isfinite().all() else NOT_FINITE


def long_losses(subject: Subject, tokens: Tensor, coords: Tensor) -> tuple[Tensor, int]:
    """The loss of each token of a text that may be too long for the model, and any fault."""
    return attempt(subject, len(tokens), lambda model: model.token_losses(tokens, coords))


@lru_cache(maxsize=1)
def _on_the_cpu(subject: AnySubject) -> AnySubject:
    """A copy of a model on the CPU. On a GPU, an index beyond the end of a table would end the process."""
    twin = copy.copy(subject)  # without its weights, which it reads again
    twin.device = "cpu"
    return twin


def without_faulty(study: Study, rows: Iterable[ResultRow], fault_of: Callable[[Subject], int]) -> Iterator[ResultRow]:
    """Withhold each result in which any run has a fault, even in a single document, and give the cause."""
    for row in rows:
        faults = {run.name: fault_of(run) for group in row.groups for run in group.subjects}
        for name, fault in faults.items():
            if fault == NOT_FINITE:
                study.notify(f"The logits of {name} are not finite on some long inputs, so it has no score on those.")
        worst = max(faults.values())
        yield row.withheld(FAULTS[worst]) if worst else row


def _allows(way: str, subject: Subject) -> bool:
    if way == "_interpolated":
        return subject.traits.interpolates
    return not way or subject.traits.is_scalable


def _interpolated(subject: Subject, coords: Tensor) -> Tensor:
    """Shrink the growing coordinates that may be fractions, so that a text spans what a training window would."""
    scale = interpolation_scale(subject.context, len(coords))
    shrunk = [axis for axis in subject.traits.continuous_axes if not restarts(subject, axis)]
    return coords * torch.tensor([scale if axis in shrunk else 1.0 for axis in subject.axes])


def _rows(study: Study, quantity: str, columns: Columns, x: float | None = None) -> Iterator[ResultRow]:
    """Give each group's mean and each pair's gap, or the cause: a model has a fault, or no text is long enough."""

    def terms(subject: Subject) -> list[Term]:
        sums, counts, _ = columns(subject)
        return [Term(sums.sum(axis=1), counts.sum(axis=1))]

    def fault(subject: Subject) -> int:
        return int(columns(subject)[2].max(initial=0))

    for row in without_faulty(study, mean_and_gap_rows(study, quantity, terms), fault):
        is_too_short = not (row.estimate.n_documents or row.status)
        yield replace(row, x=x, flags=(TOO_SHORT,) if is_too_short else row.flags)


def _training_lengths(findings: Findings, less: int = 0) -> set[tuple[str, int]]:
    """By corpus, where to mark the training lengths on an x axis that leaves out `less` tokens of a text."""
    return {
        (group.corpus, group.first.training_context - less) for group in findings.groups if group.first.training_context
    }


class LossByPosition(PerDocument):
    """The loss by [way, bin of position]. Only documents that fill the whole length count, so all bins share them."""

    ways: ClassVar[tuple[str, str]] = ("", "_interpolated")

    factor: int

    def losses(self, row: int, window: Window, stop: int, subject: Subject) -> Tensor:
        """Return the losses of the window's first `stop` tokens, read in the way `ways[row]`."""
        coords = _interpolated(subject, window.coords) if row else window.coords
        return subject.token_losses(window.tokens[:stop], coords[:stop])

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        length = self.factor * subject.context
        bins = self.factor * _BINS_PER_CONTEXT
        sums, counts, faults = np.zeros((3, 2, bins))
        text = document.split.document(document.index, length)
        if len(text) == length:
            window = subject.window(text, document.name, 0, length)
            bin_of_token = np.arange(length) * bins // length
            for row, way in enumerate(self.ways):
                if not _allows(way, subject):
                    continue
                for last in reversed(range(bins)):  # drop bins from the end until the model takes the text
                    stop = int((bin_of_token <= last).sum())
                    losses, faults[row, last] = attempt(subject, stop, partial(self.losses, row, window, stop))
                    if not faults[row, last]:
                        sums[row] = np.bincount(bin_of_token[1:stop], losses.cpu().numpy(), bins)
                        counts[row] = np.bincount(bin_of_token[1:stop], None, bins)
                        break
        return {"sums": sums, "counts": counts, "faults": faults}


class ScaledLossByPosition(LossByPosition):
    """The same losses with the rotary frequencies scaled, and the coordinates unchanged."""

    ways = ("_ntk", "_yarn")

    def losses(self, row: int, window: Window, stop: int, run: Subject) -> Tensor:
        assert isinstance(run, Run)
        encodings = map(run.model.encoding, range(run.attention_shape[0]))
        with extend(encodings, get_args(Scaling)[row], self.factor, run.labeller.spans(run.context)):
            return super().losses(0, window, stop, run)


_KINDS = (LossByPosition, ScaledLossByPosition)


class FarContext(PerDocument):
    """The loss with only the last training length of tokens, less the loss with all, at every half context."""

    factor: int

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        context = subject.context
        length = self.factor * context
        sums, counts, faults = np.zeros((3, 1, 1))
        text = document.split.document(document.index, length)
        if len(text) == length:
            whole = subject.window(text, document.name, 0, length)
            with_all, faults[0] = long_losses(subject, whole.tokens, whole.coords)
        if len(text) == length and not faults[0]:
            for stop in range(length, context, -context // 2):
                near = subject.window(text, document.name, stop - context, stop)
                with_near = subject.token_losses(near.tokens, near.coords)
                worth = with_near - with_all[stop - context : stop - 1]
                # Without the rounding, float32's own could pass for a finding.
                sums += round(worth[-context // _SCORED_SHARE :].mean().item(), 4)
                counts += 1
        return {"sums": sums, "counts": counts, "faults": faults}


class Length(Analysis):
    name = "length"
    title = "What happens beyond the training length?"
    questions = (
        gap_question("Beyond the training length, is the loss below the control's?", "loss_beyond", "below"),
        *(
            gap_question(f"With {name}, is that loss below the control's?", f"loss_beyond{way}", "below")
            for way, name in _WAYS.items()
            if way
        ),
        Question("Does the text beyond the training length lower the loss?", "far_context", "above"),
    )
    titles = {f"loss_beyond{way}": f"loss with {name}" for way, name in _WAYS.items()} | {
        "loss_beyond": "loss beyond the training length",
        "far_context": "worth of the far context",
    }
    units = {"": NATS}
    table = tuple(titles)
    main = ("loss_beyond", "far_context")
    compared = ".*_gap"
    terms = {
        "Worth of the far context": "The loss with only the last training length of tokens, less the loss with all of "
        "them. It is 0 for a model that ignores distant text, and below 0 for one that distant text disturbs.",
        "Interpolation": "The coordinates are shrunk, so that a long text spans what a training window did.",
        "NTK scaling, YaRN": "The slow rotary frequencies are lowered instead, and the fast ones stay as they are.",
    }

    factor: Count = 4  # the length that is measured, in training contexts

    def why_not_applicable(self, subject: Subject) -> str | None:
        return None if subject.training_context else "The context that this model was trained on is not known."

    def measurements(self, subject: Subject) -> list[Measurement]:
        by_position = [kind(factor=self.factor) for kind in _KINDS if _allows(kind.ways[0], subject)]
        return [*by_position, FarContext(factor=self.factor)]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        def columns(kind: Callable[..., Measurement], row: int, bins: slice, subject: Subject) -> list[np.ndarray]:
            data = study.data(subject, kind(factor=self.factor))
            return [data[key][:, row, bins] for key in ("sums", "counts", "faults")]

        for kind, row in product(_KINDS, range(2)):
            way = kind.ways[row]
            able = study.where(partial(_allows, way))
            for group, index in product(able.groups, range(self.factor * _BINS_PER_CONTEXT)):
                end = (index + 1) * group.first.context / _BINS_PER_CONTEXT
                in_bin = partial(columns, kind, row, slice(index, index + 1))
                yield from _rows(study.alone(group), f"loss{way}", in_bin, end)
            beyond = partial(columns, kind, row, slice(_BINS_PER_CONTEXT, None))
            yield from _rows(able, f"loss_beyond{way}", beyond)
            for group in study.groups:
                if group not in able.groups:
                    yield ResultRow(group, f"loss_beyond{way}", Estimate()).withheld(NOT_STRETCHED(_WAYS[way]))
        yield from _rows(study, "far_context", partial(columns, FarContext, 0, slice(1)))

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        return quantity_figure(
            "length",
            "Loss by position, out to a multiple of the training length.",
            findings.pooled(),
            findings.palette,
            "position (end of bin)",
            {f"loss{way}": f"loss with {name}" for way, name in _WAYS.items()},
            training_lengths=_training_lengths(findings),
        )


class RepeatSavings(PerDocument):
    """The loss saved on a span's second copy, by [way, stretch of the document's opening between the copies].

    The saving is against a text with a decoy in place of the first copy. Span and decoy open two later paragraphs.
    """

    span: int
    stretches: tuple[int, ...]

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        text = document.load_whole()
        starts = text.paragraph_starts
        saved, counts, faults = np.zeros((3, 2, len(self.stretches)))
        later = starts[(starts >= max(self.stretches)) & (np.diff(starts, append=len(text)) >= self.span)]
        if len(later) >= 2:
            span, decoy = (text.span(start, start + self.span) for start in later[[0, -1]])
            for column, stretch in enumerate(self.stretches):
                rest = [text.span(0, stretch), span] if stretch else [span]
                after_decoy = self._losses(subject, [decoy, *rest], document.name)
                for row, (loss, fault) in enumerate(self._losses(subject, [span, *rest], document.name)):
                    decoy_loss, decoy_fault = after_decoy[row]
                    faults[row, column] = max(decoy_fault, fault)
                    if not faults[row, column]:
                        saved[row, column] = decoy_loss - loss
                        counts[row, column] = 1
        return {"saved": saved, "counts": counts, "faults": faults}

    def _losses(self, subject: Subject, parts: list[TokenStream], name: str) -> list[tuple[float, int]]:
        """For each way, return the last part's mean loss and any fault. That part's first token is left out."""
        text = join_paragraphs(parts)
        window = subject.window(text, name, 0, len(text))
        found = [long_losses(subject, window.tokens, window.coords)]
        if subject.training_context and subject.traits.interpolates:
            if len(text) <= subject.training_context:
                found.append(found[0])
            else:
                found.append(long_losses(subject, window.tokens, _interpolated(subject, window.coords)))
        return [(losses[1 - self.span :].mean().item(), fault) for losses, fault in found]


class Retrieval(Analysis):
    name = "retrieval"
    title = "How well does each model retrieve a span that it has seen?"
    questions = (
        gap_question("Within the training length, is retrieval better than the control's?", "saved_near", "above"),
        gap_question("Beyond the training length, is retrieval better than the control's?", "saved_far", "above"),
    )
    titles = {"saved_near": "loss saved nearby", "saved_far": "loss saved far back"}
    units = {"": NATS}
    table = tuple(titles)
    main = table
    compared = ".*_gap"
    terms = {"Retrieval": "The loss that a model saves on a span of text because it has seen that span before."}

    span: Annotated[int, Field(ge=2)] = 32  # the number of tokens that are repeated
    factor: Annotated[float, Field(gt=0, le=1000)] = 2  # the longest stretch between the two copies, in contexts

    def _stretches(self, subject: Subject) -> list[int]:
        return sorted({0, *(int(self.factor * subject.context) // 2**step for step in range(_STRETCHES))})

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [RepeatSavings(span=self.span, stretches=tuple(self._stretches(subject)))]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        def columns(row: int, chosen: list[int] | list[bool], subject: Subject) -> list[np.ndarray]:
            data = study.data(subject, *self.measurements(subject))
            return [data[key][:, row, chosen] for key in ("saved", "counts", "faults")]

        def by_reach(far: bool, subject: Subject) -> list[np.ndarray]:
            chosen = [(stretch + 2 * self.span > subject.context) == far for stretch in self._stretches(subject)]
            return columns(0, chosen, subject)

        for group in study.groups:
            interpolates = group.first.training_context and group.first.traits.interpolates
            for row, quantity in enumerate(["saved", "saved_interpolated"] if interpolates else ["saved"]):
                for column, stretch in enumerate(self._stretches(group.first)):
                    yield from _rows(study.alone(group), quantity, partial(columns, row, [column]), stretch)

        for quantity in ("saved_near", "saved_far"):
            rows = _rows(study, quantity, partial(by_reach, quantity == "saved_far"))
            yield from (row for row in rows if row.groups[0].first.training_context)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        return quantity_figure(
            "retrieval",
            "The loss saved on a repeated span, against a context with another span in place of the first copy.",
            findings.pooled(),
            findings.palette,
            "tokens between the copies",
            {"saved": "saved, nats a token", "saved_interpolated": "saved, with interpolation"},
            baseline=0,
            training_lengths=_training_lengths(findings, less=2 * self.span),
        )
