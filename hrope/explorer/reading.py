"""One model's pass over one text, and the numbers that the page shows of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hrope.analyses.well.sums import PairCells
from hrope.evaluation.attention import floored_log, log_mean_attention
from hrope.model.capture import Prefix
from hrope.model.scores import ScoreFactors
from hrope.report.attention import paragraph_map
from hrope.runs.run import Run
from hrope.stats.curves import shared_pairs
from hrope.stats.intervals import divide

Head = tuple[int, int] | None  # a layer and one of its heads; None: the mean of all


def of_head(values: Tensor, head: Head) -> Tensor:
    """values: [layers, heads, ...]"""
    return values.mean(dim=(0, 1)) if head is None else values[head]


@dataclass(frozen=True)
class Reading:
    """What is kept of a pass. Any row of any head follows from it without the model."""

    factors: ScoreFactors
    losses: Tensor  # of each token but the first
    log_attention: Tensor  # a(i, j)
    maps: Tensor  # [layers, heads, paragraphs, paragraphs]
    drops: np.ndarray | None  # [layers, heads]: log attention across a boundary less within, at equal distance

    def row(self, query: int, head: Head) -> tuple[Tensor, dict[str, Tensor]]:
        """One query's attention to the tokens up to itself, and the parts of those scores."""
        parts = {name: part[:, :, 0, : query + 1] for name, part in self.factors.parts(slice(query, query + 1)).items()}
        attention = torch.stack(list(parts.values())).sum(dim=0).softmax(dim=-1)
        return of_head(attention, head), {name: of_head(part, head) for name, part in parts.items()}


def read(run: Run, tokens: Tensor, coords: Tensor, paragraph: Tensor, with_drops: bool) -> Reading:
    """`paragraph` counts the text's own paragraphs from 0. The maps keep to them, so edits can be compared."""
    prefix, maps, sums = Prefix(keeps_losses=True, keeps_queries=True), [], []
    cells = PairCells(paragraph, len(tokens), 0, run.device) if with_drops else None

    def layers() -> Iterator[Tensor]:
        for attention in run.attention_by_layer(tokens, coords[None], 0, prefix):
            maps.append(paragraph_map(attention[0], paragraph))
            if cells:
                sums.append(cells.add_up(floored_log(cells.pairs_of(attention[0]))))
            yield attention

    log_attention, drops = log_mean_attention(layers())[0], None
    if cells:
        counts = cells.counts()  # [distance, within or across]
        weight, means = shared_pairs(list(counts.T)), divide(torch.stack(sums).cpu().numpy(), counts, 0)
        drops = (means[..., 1] - means[..., 0]) @ weight / (weight.sum() or math.nan)
    assert prefix.losses is not None
    factors = ScoreFactors.left_by(prefix, run.model, coords)
    return Reading(factors, prefix.losses[0], log_attention, torch.stack(maps), drops)
