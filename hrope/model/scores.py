"""Split the attention logits into parts that add up to them.

A rotary logit is a sum over pairs of channels, so it has a part for each axis. Any other has a part for the
`content`, which the model would give without an encoding, and the rest is that of the `position`.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hrope.model.capture import KVCache
from hrope.model.decoder import Decoder


@dataclass(frozen=True)
class ScoreFactors:
    """The scaled queries and the keys of one text. They are far smaller than the logits that they give."""

    queries: Tensor  # [layers, heads, time, head_dim]
    keys: Tensor
    owners: list[str]  # for each channel, the part that it belongs to
    start_keys: Tensor | None = None  # [layers, heads, 1, head_dim], of the start token if the model has one
    added: tuple[str, Tensor] | None = None  # a part that has no factors, and its logits [layers, heads, time, time]

    @classmethod
    def of_text(cls, queries: Tensor, keys: Tensor, start_length: int, owners: list[str]) -> "ScoreFactors":
        """Set any start token apart from the queries and keys of the text that follows it."""
        start_keys = keys[:, :, :start_length] if start_length else None
        return cls(queries[:, :, start_length:], keys[:, :, start_length:], owners, start_keys)

    @classmethod
    def left_by(cls, cache: KVCache, model: Decoder) -> "ScoreFactors":
        """Take the factors from a forward pass over one text that has kept its logits."""
        layers = cache.logits
        if owners := model.channel_axes():
            queries, keys = torch.cat([each.queries for each in layers]), torch.cat([each.keys for each in layers])
            biases = [each.bias.expand(-1, queries.shape[1], -1, -1) for each in layers if each.bias is not None]
            added = ("token", torch.cat(biases)) if biases else None
            return replace(cls.of_text(queries, keys, model.start_length, owners), added=added)
        queries, keys = map(torch.cat, zip(*(each.unrotated or () for each in layers), strict=True))
        queries = queries / math.sqrt(queries.shape[-1])
        position = torch.cat([each.block() for each in layers]).sub_(queries @ keys.mT)
        return cls(queries, keys, ["content"] * keys.shape[-1], added=("position", position))

    def attention(self, query: int) -> Tensor:
        """One query's weights [layers, heads, keys] up to itself. They lack the share of any start token."""
        logits = sum(self.parts(slice(query, query + 1)).values(), torch.zeros(()))[:, :, 0, : query + 1]
        if self.start_keys is not None:
            logits = torch.cat((logits, (self.start_keys * self.queries[:, :, query, None]).sum(dim=-1)), dim=-1)
        return logits.softmax(dim=-1)[..., : query + 1]

    def parts(self, rows: slice = slice(None)) -> dict[str, Tensor]:
        """By axis, the attention logits [layers, heads, queries, keys] of the queries in `rows`."""
        queries, axes = self.queries[:, :, rows], list(dict.fromkeys(self.owners))
        apart = [queries * queries.new_tensor([owner == axis for owner in self.owners]) for axis in axes]
        logits = torch.cat(apart, dim=2) @ self.keys.mT  # one product, since reading the keys is most of the work
        parts = dict(zip(axes, logits.chunk(len(axes), dim=2), strict=True))
        if self.added:
            name, logits = self.added
            parts[name] = logits[:, :, rows] + parts.get(name, 0)
        return parts
