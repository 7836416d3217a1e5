"""How much loss does a model save on a span that it has seen some way back?"""

from collections.abc import Iterator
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
from hrope.evaluation.rows import ResultRow, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import gap_question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

_STEPS = 6  # each stretch is twice the one before


class RepeatSavings(PerDocument):
    """The loss saved on a span's second copy, when a stretch of the document's opening lies between the copies.

    The comparison has a decoy in place of the first copy. Span and decoy open two later paragraphs.
    """

    span: int
    stretches: tuple[int, ...]

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        text = document.load_whole()
        starts, saved = text.paragraph_starts, np.full((2, len(self.stretches)), np.nan)
        later = starts[(starts >= max(self.stretches)) & (np.diff(starts, append=len(text)) >= self.span)]
        if len(later) >= 2:
            span, decoy = (text.span(start, start + self.span) for start in (later[0], later[-1]))
            for column, stretch in enumerate(self.stretches):
                between = [text.span(0, stretch)] if stretch else []
                without, seen = (
                    self._losses(subject, [first, *between, span], document.name) for first in (decoy, span)
                )
                saved[:, column] = without - seen
        return {"saved": np.nan_to_num(saved), "counts": np.isfinite(saved).astype(np.int32)}

    def _losses(self, subject: Subject, parts: list[TokenStream], name: str) -> np.ndarray:
        """The last part's loss, plain and interpolated, without its first token: nothing announces a repeat."""
        text, losses = join_paragraphs(parts), np.full(2, np.nan)
        window = subject.window(text, name, 0, len(text))
        if len(text) <= (subject.traits.position_limit or len(text)):
            losses[:] = subject.token_losses(window.tokens, window.coords)[1 - self.span :].mean().item()
        if subject.training_context is None or not subject.traits.interpolates:
            losses[1] = np.nan
        elif len(text) > subject.training_context:
            shrunk = interpolated(subject, window.coords)
            losses[1] = subject.token_losses(window.tokens, shrunk)[1 - self.span :].mean().item()
        return losses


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
        def terms(row: int, column: int, subject: Subject) -> list[Term]:
            data = study.data(subject, self._savings(subject))
            return [Term(data["saved"][:, row, column], data["counts"][:, row, column])]

        for group in groups:
            interpolates = group.first.training_context and group.first.traits.interpolates
            for row, quantity in enumerate(("saved", "saved_interpolated")[: 2 if interpolates else 1]):
                for column, stretch in enumerate(self._savings(group.first).stretches):
                    rows = mean_rows(study, [group], quantity, partial(terms, row, column), x=stretch)
                    yield from explain_missing(rows, positions=(stretch + 2 * self.span) * (row == 0))

        def overall(far: bool, subject: Subject) -> list[Term]:
            data, lengths = study.data(subject, self._savings(subject)), np.array(self._savings(subject).stretches)
            chosen = (lengths + 2 * self.span > subject.context) == far
            return [Term(*(data[key][:, 0, chosen].sum(axis=1) for key in ("saved", "counts")))]

        trained = [group for group in groups if group.first.training_context]
        for far, quantity in ((False, "saved_near"), (True, "saved_far")):
            yield from overall_rows(study, trained, pairs, quantity, partial(overall, far), needs_positions=far)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        caption = "The loss saved on a repeated span, against a context with another span in place of the first copy."
        labels = {"saved": "saved, nats a token", "saved_interpolated": "saved, with interpolation"}
        shown = findings.pooled(), findings.palette, "tokens between the copies", labels
        marks = training_lengths(findings.groups, less=2 * self.span)
        return quantity_figure("retrieval", caption, *shown, baseline=0, training_lengths=marks)
