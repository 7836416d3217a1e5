"""Contextual position encoding, CoPE (Golovneva et al. 2024)."""

import math

import torch
from torch import Tensor, nn

from hrope.encodings.common import check_setting, widened
from hrope.encodings.interface import Coords, Encoding, Shape


class Cope(Encoding):
    """Each query counts the keys that it attends to, and that count is a key's position.

    A key counts by the sigmoid of its logit. The logit then gains the query's product with a learned vector for the
    position, which is interpolated in a table of `positions` rows that the heads share.
    """

    axes: tuple[str, ...] = ()

    def __init__(self, shape: Shape, positions: int = 64) -> None:
        super().__init__(shape)
        check_setting("positions", positions, 2, 65_536, whole=True)
        self.table = nn.Parameter(torch.zeros(positions, shape.head_dim))

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        content = widened(super().logits(q, k, x, coords))
        last = len(self.table) - 1
        position = content.sigmoid().tril().flip(-1).cumsum(-1).flip(-1).clamp(max=last)
        by_row = widened(q @ self.table.T) / math.sqrt(self.shape.head_dim)
        below = position.long().clamp(0, last - 1)  # also keeps the NaN of a diverged run from indexing out of bounds
        return content + by_row.gather(-1, below) + (position - below) * by_row.diff().gather(-1, below)
