"""p(l, D): how a phrase's hidden states change when it is moved D positions away from its prefix."""

from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.model.subject import Subject

_PUBLISHED_REACH = 600
_POINTS_PER_PART = 32
_TOKENS_PER_BATCH = 1024


class Displacements(Measurement):
    """How the phrases' hidden states change at each displacement of `grid`.

    Masked filler equals a jump in the coordinate, so no filler is computed, and the prefix only once.
    """

    axis: str
    prefix: tuple[int, ...]
    phrases: tuple[tuple[int, ...], ...]
    pooling: Literal["last", "mean"]
    grid: tuple[float, ...]

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        @cache
        def prepared() -> tuple[Callable[[Tensor], Tensor], Tensor]:
            states = self.states(subject)
            return states, states(torch.zeros(1))

        def measure(grid: tuple[float, ...]) -> Arrays:
            states, unmoved = prepared()
            size = max(1, _TOKENS_PER_BATCH // np.size(self.phrases))
            batches = [_summary(states(batch) - unmoved, unmoved) for batch in torch.tensor(grid).split(size)]
            return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}

        starts = range(0, len(self.grid), _POINTS_PER_PART)
        return [partial(measure, self.grid[first : first + _POINTS_PER_PART]) for first in starts]

    def states(self, subject: Subject) -> Callable[[Tensor], Tensor]:
        """From displacements [D] to pooled hidden states [D, layers + 1, phrases, width]."""
        phrases, before = torch.tensor(self.phrases), len(self.prefix)
        coords = torch.zeros(before + phrases.shape[1], len(subject.axes))
        coords[:, subject.axes.index("token")] = torch.arange(len(coords))
        continuation = subject.after_prefix(torch.tensor(self.prefix, dtype=torch.long), coords[:before])

        def at(displacements: Tensor) -> Tensor:
            moved = coords[before:].repeat(len(displacements), len(phrases), 1, 1)
            moved[..., subject.axes.index(self.axis)] += displacements[:, None, None]
            layers = continuation(phrases.repeat(len(displacements), 1), moved.flatten(0, 1))
            pooled = [(state[:, -1].clone() if self.pooling == "last" else state.mean(dim=1)) for state in layers]
            return torch.stack([state.unflatten(0, moved.shape[:2]) for state in pooled], dim=1)

        return at


def _summary(changes: Tensor, unmoved: Tensor) -> Arrays:
    count, mean = changes.shape[2], changes.mean(dim=2)
    directions = normalize(changes, dim=-1).sum(dim=2)
    arrays = {
        "p": mean,
        # The sum of all pairwise cosines is the squared length of the summed directions.
        "agreement": (directions.square().sum(dim=-1) - count) / (count * (count - 1)),
        "agreement_with_mean": (directions * normalize(mean, dim=-1)).sum(dim=-1) / count,
        "relative_norm": mean.norm(dim=-1) / unmoved.norm(dim=-1).mean(dim=2),
    }
    return {key: value.cpu().numpy() for key, value in arrays.items()}


class Frequencies(Measurement):
    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        return [lambda: {f"of_{axis}": values.cpu().numpy() for axis, values in subject.frequencies().items()}]


def default_reach(subject: Subject, axis: str, used: int) -> float:
    """The largest displacement: the published 600, or what the model has met on that axis."""
    if subject.training_context is None:
        return min(_PUBLISHED_REACH, (subject.traits.position_limit or _PUBLISHED_REACH + used) - used)
    documents = Sample("validation", 1, 100).documents(subject)
    windows = (window for d in documents for window in islice(subject.windows_of(d.load(), d.name), 1))
    spans = [int(np.ptp(window.true[axis].numpy())) if axis in window.true else 0 for window in windows]
    if subject.description.settings.get(f"model.axes.{axis}.rule") == "reading_order" or not any(spans):
        spans = [subject.context]
    return float(max(2, min(_PUBLISHED_REACH, subject.context - used, np.quantile(spans, 0.95))))
