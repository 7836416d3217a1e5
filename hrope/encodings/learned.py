"""Learned absolute positions, as in GPT-2."""

import torch
from torch import Tensor, nn

from hrope.core.errors import HropeError
from hrope.encodings.interface import INIT_STD, Coords, Shape
from hrope.encodings.nope import Nope


class Learned(Nope):
    """Adds a learned vector for each position to the token embeddings."""

    axes = ("token",)
    decays = True  # like the token embeddings

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.table = nn.Parameter(torch.empty(shape.context, shape.width).normal_(std=INIT_STD))

    def embed(self, coords: Coords) -> Tensor:
        """A fractional position lies on the line between its two neighbours."""
        position = coords["token"]
        last = len(self.table) - 1
        if not (self.training or torch.compiler.is_compiling()) and not 0 <= position.min() <= position.max() <= last:
            raise HropeError(
                f"A learned table has the positions 0 to {last}, but was asked for {position.min().item():g} to "
                f"{position.max().item():g}. Shorten the text, or scale the coordinates down to interpolate."
            )
        below = nn.functional.embedding(position.long(), self.table)
        if not position.is_floating_point():
            return below
        above = nn.functional.embedding(position.ceil().long(), self.table)
        return torch.lerp(below, above, position.frac().unsqueeze(-1).to(below.dtype))
