"""How much loss does a model save on a span that it has seen some way back?"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from data_modules.heldout import HeldOutDocument
from data_modules.store.stream import TokenStream, join_paragraphs
from hrope.analyses.length import explain_missing, interpolated, overall_rows, training_lengths
from hrope.evaluation.analysis import NATS, Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.plots import ReportFigure, quantity_figure
from hrope.evaluation.reach import long_losses
from hrope.evaluation.rows import ResultRow, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import gap_question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

_STEPS = 6  # each stretch is twice the one before

Columns = Callable[[Subject], np.ndarray]  # which of a model's stretches a result is about


class RepeatSavings(PerDocument):
    """The loss saved on a span's second copy, when a stretch of the document's opening lies between the copies.

    The comparison has a decoy in place of the first copy. Span and decoy open two later paragraphs.
    """

    span: int
    stretches: tuple[int, ...]

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        text = document.load_whole()
        starts = text.paragraph_starts
        saved, counts, faults = np.zeros((3, 2, len(self.stretches)))
        later = starts[(starts >= max(self.stretches)) & (np.diff(starts, append=len(text)) >= self.span)]
        if len(later) >= 2:
            span, decoy = (text.span(start, start + self.span) for start in (later[0], later[-1]))
            for column, stretch in enumerate(self.stretches):
                between = [text.span(0, stretch)] if stretch else []
                without, seen = (
                    self._losses(subject, [first, *between, span], document.name) for first in (decoy, span)
                )
                for row, ((decoy_loss, decoy_fault), (loss, fault)) in enumerate(zip(without, seen, strict=True)):
                    faults[row, column] = max(decoy_fault, fault)
                    if not faults[row, column]:
                        saved[row, column], counts[row, column] = decoy_loss - loss, 1
        return {"saved": saved, "counts": counts, "faults": faults}

    def _losses(self, subject: Subject, parts: list[TokenStream], name: str) -> list[tuple[float, int]]:
        """The last part's loss and any fault, plain and interpolated. Nothing announces its first token."""
        text = join_paragraphs(parts)
        window = subject.window(text, name, 0, len(text))
        found = [long_losses(subject, window.tokens, window.coords)]
        if subject.training_context and subject.traits.interpolates:
            fits = len(text) <= subject.training_context
            found.append(
                found[0] if fits else long_losses(subject, window.tokens, interpolated(subject, window.coords))
            )
        return [(losses[1 - self.span :].mean().item(), fault) for losses, fault in found]


class Retrieval(Analysis):
    name = "retrieval"
    title = "How well does each model retrieve a span that it has seen?"
    questions = (
        gap_question("Within the training length, is retrieval better than the control's?", "saved_near", "above"),
        gap_question("Beyond the training length, is retrieval better than the control's?", "saved_far", "above"),
    )
    titles = {"saved_near": "loss saved nearby", "saved_far": "loss saved far back"}
    units, table, main, compared = {"": NATS}, tuple(titles), tuple(titles), ".*_gap"
    terms = {"Retrieval": "The loss that a model saves on a span of text because it has seen that span before."}

    span: Annotated[int, Field(ge=2)] = 32  # the number of tokens that are repeated
    factor: Annotated[float, Field(gt=0, le=1000)] = 2  # the longest stretch between the two copies, in contexts

    def _savings(self, subject: Subject) -> RepeatSavings:
        stretches = {0, *(int(self.factor * subject.context) >> step for step in range(_STEPS))}
        return RepeatSavings(span=self.span, stretches=tuple(sorted(stretches)))

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self._savings(subject)]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(row: int, columns: Columns, subject: Subject) -> list[Term]:
            data = study.data(subject, self._savings(subject))
            return [Term(*(data[key][:, row, columns(subject)].sum(axis=1) for key in ("saved", "counts")))]

        def fault(row: int, columns: Columns, subject: Subject) -> int:
            return int(study.data(subject, self._savings(subject))["faults"][:, row, columns(subject)].max(initial=0))

        def at(stretch: int, subject: Subject) -> np.ndarray:
            return np.array(self._savings(subject).stretches) == stretch

        def by_reach(far: bool, subject: Subject) -> np.ndarray:
            return (np.array(self._savings(subject).stretches) + 2 * self.span > subject.context) == far

        for group in groups:
            interpolates = group.first.training_context and group.first.traits.interpolates
            for row, quantity in enumerate(("saved", "saved_interpolated")[: 2 if interpolates else 1]):
                for stretch in self._savings(group.first).stretches:
                    rows = mean_rows(study, [group], quantity, partial(terms, row, partial(at, stretch)), x=stretch)
                    yield from explain_missing(study, rows, partial(fault, row, partial(at, stretch)))

        trained = [group for group in groups if group.first.training_context]
        for far, quantity in ((False, "saved_near"), (True, "saved_far")):
            rows = overall_rows(study, trained, pairs, quantity, partial(terms, 0, partial(by_reach, far)))
            yield from explain_missing(study, rows, partial(fault, 0, partial(by_reach, far)))

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        caption = "The loss saved on a repeated span, against a context with another span in place of the first copy."
        labels = {"saved": "saved, nats a token", "saved_interpolated": "saved, with interpolation"}
        shown = findings.pooled(), findings.palette, "tokens between the copies", labels
        marks = training_lengths(findings.groups, less=2 * self.span)
        return quantity_figure("retrieval", caption, *shown, baseline=0, training_lengths=marks)
