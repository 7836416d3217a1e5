"""An attention score is a sum over planes, so it splits exactly into a part for each axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hrope.model.capture import Prefix
from hrope.model.decoder import Decoder


@dataclass(frozen=True)
class ScoreFactors:
    """The queries and keys of one text, rotated and scaled. They are far smaller than the scores that they give."""

    queries: Tensor  # [layers, heads, time, head_dim]
    keys: Tensor
    owners: list[str]  # for each channel, the axis that turns it, or "unrotated"
    bias: Tensor | None = None  # [heads, time, time], which ALiBi adds for the token distance

    @classmethod
    def left_by(cls, prefix: Prefix, model: Decoder, coords: Tensor) -> "ScoreFactors":
        """From a pass over one text that has kept its queries."""
        coords, owners = coords[None].to(prefix.keys[0].device), model.channel_owners()
        bias = model.positions.bias(coords, coords)
        return cls(torch.cat(prefix.queries), torch.cat(prefix.keys), owners, None if bias is None else bias[0])

    def parts(self, rows: slice = slice(None)) -> dict[str, Tensor]:
        """By axis, the scores [layers, heads, queries, keys] of the queries in `rows`."""
        queries, axes = self.queries[:, :, rows], list(dict.fromkeys(self.owners))
        apart = [queries * queries.new_tensor([owner == axis for owner in self.owners]) for axis in axes]
        scores = torch.cat(apart, dim=2) @ self.keys.mT  # one product, since reading the keys is most of the work
        parts = dict(zip(axes, scores.chunk(len(axes), dim=2), strict=True))
        if self.bias is not None:
            parts["token"] = self.bias[:, rows].repeat(len(queries), 1, 1, 1)
        return parts
