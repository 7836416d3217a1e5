"""An attention logit is a sum over pairs of channels, so it splits exactly into a part for each axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hrope.model.capture import Prefix
from hrope.model.decoder import Decoder


@dataclass(frozen=True)
class ScoreFactors:
    """The queries and keys of one text, rotated and scaled. They are far smaller than the logits that they give."""

    queries: Tensor  # [layers, heads, time, head_dim]
    keys: Tensor
    owners: list[str]  # for each channel, the axis that rotates it, or "unrotated"
    bias: Tensor | None = None  # [heads, time, time], which ALiBi adds for the token distance
    start_keys: Tensor | None = None  # [layers, heads, 1, head_dim], of the start token if the model has one

    @classmethod
    def of_text(
        cls, queries: Tensor, keys: Tensor, start_length: int, owners: list[str], bias: Tensor | None = None
    ) -> "ScoreFactors":
        """Set any start token apart from the queries and keys of the text that follows it."""
        start_keys = keys[:, :, :start_length] if start_length else None
        return cls(queries[:, :, start_length:], keys[:, :, start_length:], owners, bias, start_keys)

    @classmethod
    def left_by(cls, prefix: Prefix, model: Decoder, coords: Tensor) -> "ScoreFactors":
        """Take the factors from a forward pass over one text that has kept its queries."""
        coords, owners = coords[None].to(prefix.keys[0].device), model.channel_owners()
        bias = model.positions.bias(coords, coords)
        queries, keys = torch.cat(prefix.queries), torch.cat(prefix.keys)
        return cls.of_text(queries, keys, model.start_length, owners, None if bias is None else bias[0])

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
        if self.bias is not None:
            parts["token"] = self.bias[:, rows].repeat(len(queries), 1, 1, 1)
        return parts
