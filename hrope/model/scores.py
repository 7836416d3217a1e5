"""An attention score is a sum over planes, so it splits exactly into a part for each axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hrope.model.capture import Prefix
from hrope.model.transformer import Transformer

UNROTATED = "unrotated"


@dataclass(frozen=True)
class ScoreFactors:
    """The queries and keys of one text, rotated and scaled. They are far smaller than the scores that they give."""

    queries: Tensor  # [layers, heads, time, head_dim]
    keys: Tensor
    owners: list[str]  # for each channel, the axis that turns it, or "unrotated"
    bias: Tensor | None = None  # [heads, time, time], which ALiBi adds for the token distance

    @classmethod
    def left_by(cls, prefix: Prefix, model: Transformer, coords: Tensor) -> "ScoreFactors":
        """From a pass over one text that has kept its queries."""
        settings, coords = model.settings, coords[None].to(prefix.keys[0].device)
        turned = zip(settings.axes, settings.planes, strict=True) if settings.scheme == "rotary" else ()
        owners = [axis if settings.sees(axis) else UNROTATED for axis, planes in turned for _ in range(2 * planes)]
        owners += [UNROTATED] * (settings.head_dim - len(owners))
        bias = model.positions.bias(coords, coords)
        return cls(torch.cat(prefix.queries), torch.cat(prefix.keys), owners, None if bias is None else bias[0])

    def parts(self, rows: slice = slice(None)) -> dict[str, Tensor]:
        """By axis, the scores [layers, heads, queries, keys] of the queries in `rows`."""
        queries, parts = self.queries[:, :, rows], {}
        for owner in dict.fromkeys(self.owners):
            own = queries.new_tensor([name == owner for name in self.owners])
            parts[owner] = (queries * own) @ self.keys.mT
        if self.bias is not None:
            parts["token"] = self.bias[:, rows].repeat(len(queries), 1, 1, 1)
        return parts
