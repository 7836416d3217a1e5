"""Run one model over one text, and keep the numbers that the page shows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hrope.analyses.heads import head_curves, head_products
from hrope.evaluation.attention import log_mean_attention
from hrope.model.capture import KVCache
from hrope.model.scores import ScoreFactors
from hrope.report.attention import paragraph_map
from hrope.runs.run import Run
from hrope.stats.within import DEPTH_RANGE

Head = tuple[int, int] | None  # a layer and one of its heads; None: the mean of all
_FEWEST_PAIRS = 50  # of tokens at one displacement, for the head grid to use it


def of_head(values: Tensor, head: Head) -> Tensor:
    """Select one head of `values` [layers, heads, ...], or average over all heads."""
    return values.mean(dim=(0, 1)) if head is None else values[head]


@dataclass(frozen=True)
class PassResults:
    """The results of one forward pass. Any row of any head's attention follows from them without the model."""

    factors: ScoreFactors
    losses: Tensor  # of each token but the first
    log_attention: Tensor  # a(i, j)
    maps: Tensor  # [layers, heads, paragraphs, paragraphs]
    curves: np.ndarray | None  # [layers, heads, displacements]: the within-query curve, as far as the text decides it
    is_right: Tensor | None  # on a task: for each token but the first, whether it was the model's likeliest

    def logit_parts(self, query: int, head: Head) -> dict[str, Tensor]:
        """Return each axis's part of one query's attention logits, for the tokens up to itself."""
        parts = self.factors.parts(range(query, query + 1))
        return {name: of_head(part[:, :, 0, : query + 1], head) for name, part in parts.items()}

    def log_rows(self, queries: range, head: Head) -> Tensor:
        """Return the log attention [queries, keys] of some queries, to the tokens up to the first of them."""
        if head is None:
            return self.log_attention[queries.start : queries.stop, : queries.start + 1]
        return self.factors.log_attention(head[0], queries)[head[1], :, : queries.start + 1]


def read(run: Run, tokens: Tensor, coords: Tensor, paragraph: Tensor, with_curves: bool) -> PassResults:
    """Run the model. The maps and curves go by `paragraph`, the text's own labels, so that edits can be compared."""
    cache, maps, sums = KVCache(keeps_losses=True, keeps_logits=True), [], []

    def layers() -> Iterator[Tensor]:
        for layer in run.log_attention_by_layer(tokens, coords[None], 0, cache):
            maps.append(paragraph_map(layer[0].exp(), paragraph))
            if with_curves:
                sums.append(head_products(layer[0], paragraph, run.device))
            yield layer

    log_attention = log_mean_attention(layers())[0]
    assert cache.losses is not None
    factors = ScoreFactors.left_by(cache, run.model)
    is_right = None
    if run.task:
        with torch.no_grad():
            logits = run.model(tokens[None].to(run.device), coords[None].to(run.device))
        is_right = logits[0, :-1].argmax(dim=-1).cpu() == tokens[1:]
    curves = _fit(sums) if sums else None
    return PassResults(factors, cache.losses[0], log_attention, torch.stack(maps), curves, is_right)


def _fit(layers: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray | None:
    """Return each head's W(1) to W(3), cut before the first that the text does not decide. None means all are cut."""
    products, pairs = np.stack([products for products, _ in layers]), layers[0][1]
    curves = head_curves(products, pairs)
    is_decided = np.isfinite(curves).all(axis=(0, 1)) & (pairs >= _FEWEST_PAIRS)
    reach = int(is_decided[:DEPTH_RANGE].cumprod().sum())
    return curves[..., :reach] if reach else None
