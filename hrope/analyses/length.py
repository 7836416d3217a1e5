"""What happens to the loss beyond the training context, with and without interpolation?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from data_modules.heldout import HeldOutDocument
from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement, PerDocument
from hrope.analyses.rows import Row, mean_rows
from hrope.analyses.study import Analysis, Study
from hrope.analyses.subject import Subject
from hrope.stats.means import Term

BEYOND_TABLE = "a learned table has no such position without interpolation"
_BINS_PER_CONTEXT = 4


def interpolated(subject: Subject, coords: Tensor) -> Tensor:
    """Shrink the coordinates that grow with a text, so that it spans what a training window would."""
    settings, scale = subject.description.settings, min(1.0, (subject.context - 1) / (len(coords) - 1))

    def grows(axis: str) -> bool:
        restarts = axis in ("sentence", "token") and settings.get("model.indexing") == "nested"
        return not restarts or settings.get(f"model.axes.{axis}.rule") == "reading_order"

    return coords * torch.tensor([scale if grows(axis) else 1.0 for axis in subject.axes])


class LossByPosition(PerDocument):
    """Only documents that fill the whole length count, so that every position sees the same ones."""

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

    factor: PositiveInt = 4

    def obstacle(self, subject: Subject) -> str | None:
        return None if subject.training_context else "The context that this model was trained on is not known."

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [LossByPosition(factor=self.factor)]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        def terms(row: int, place: int, subject: Subject) -> list[Term]:
            data = study.data(subject, *self.measurements(subject))
            return [Term(data["sums"][:, row, place], data["counts"][:, row, place])]

        for group in groups:
            context, limit = group.first.context, group.first.position_limit
            for row, quantity in enumerate(("loss", "loss_interpolated")):
                for place in range(self.factor * _BINS_PER_CONTEXT):
                    end = (place + 1) * context / _BINS_PER_CONTEXT
                    for result in mean_rows(study, [group], quantity, partial(terms, row, place), x=end):
                        if row == 0 and limit and end > limit:
                            result = replace(result, status="not_applicable", note=BEYOND_TABLE)
                        elif not result.estimate.n_documents:
                            result = replace(result, note=f"no held-out document has {self.factor * context} tokens")
                        yield result
