"""Split the attention logits into parts that add up to them.

A rotary logit is a sum over pairs of channels, so it has a part for each axis. Any other has a part for the
`content`, which the model would give without an encoding, and the rest is that of the `position`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hrope.encodings.interface import UNROTATED
from hrope.model.attention import Logits, mask_later_keys
from hrope.model.capture import KVCache
from hrope.model.decoder import Decoder


@dataclass(frozen=True)
class ScoreFactors:
    """Each layer's logits for one text. As queries and keys, they are far smaller than their products."""

    layers: list[Logits]
    owners: list[list[str] | None]  # by layer, the part that each channel belongs to; None if they do not split so
    start_length: int  # 1 if the first query and key are those of a start token

    @classmethod
    def left_by(cls, cache: KVCache, model: Decoder) -> "ScoreFactors":
        """Take the factors from a forward pass over one text that has kept its logits."""
        return cls(cache.logits, [model.channel_axes(layer) for layer in range(len(cache.logits))], model.start_length)

    def log_attention(self, layer: int, queries: range) -> Tensor:
        """One layer's log attention [heads, queries, keys]. It lacks the share of any start token."""
        first = self.start_length + queries.start
        logits = self.layers[layer].block(slice(first, first + len(queries)), first + len(queries))
        return mask_later_keys(logits).log_softmax(dim=-1)[0, :, :, self.start_length :]

    def parts(self, queries: range | None = None) -> dict[str, Tensor]:
        """By part, the attention logits [layers, heads, queries, keys]. A layer without that part has zeros."""
        skipped = self.start_length
        rows = slice(skipped, None) if queries is None else slice(skipped + queries.start, skipped + queries.stop)
        layers = [_parts(logits, owners, rows) for logits, owners in zip(self.layers, self.owners, strict=True)]
        zeros = torch.zeros_like(next(iter(layers[0].values())))
        names = dict.fromkeys(name for parts in layers for name in parts)
        return {name: torch.cat([parts.get(name, zeros) for parts in layers])[..., skipped:] for name in names}


def _parts(logits: Logits, owners: list[str] | None, rows: slice) -> dict[str, Tensor]:
    if not owners:
        assert logits.unrotated
        queries, keys = logits.unrotated
        content = queries[:, :, rows] @ keys.mT / math.sqrt(keys.shape[-1])
        return {"content": content, "position": logits.block(rows) - content}
    if not logits.is_rotated:
        owners = [UNROTATED] * len(owners)
    queries, axes = logits.queries[:, :, rows], list(dict.fromkeys(owners))
    apart = [queries * queries.new_tensor([owner == axis for owner in owners]) for axis in axes]
    products = torch.cat(apart, dim=2) @ logits.keys.mT  # one product, since reading the keys is most of the work
    parts = dict(zip(axes, products.chunk(len(axes), dim=2), strict=True))
    if logits.bias is not None:
        parts["token"] = parts.get("token", torch.zeros_like(parts[axes[0]])) + logits.bias[:, :, rows]
    return parts
