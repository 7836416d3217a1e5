"""Auto-2D-RoPE (Wen et al. 2026), which learns where the rows of its grid begin."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hrope.encodings.common import check_setting, widened
from hrope.encodings.interface import INIT_STD, Coords, Encoding, Shape
from hrope.encodings.rope_2d import grid_rotary


class Auto2d(Encoding):
    """Rotates half of the pairs of channels by a row and half by a column, which each layer computes from its input.

    Two gates of a token give the next token's coordinates: column <- keep * column + step, and row <- row + 1 - keep.
    `gate_bias` is the gates' initial bias. At 3, a row has about twenty tokens.
    """

    axes: tuple[str, ...] = ()

    def __init__(self, shape: Shape, base: float = 10_000, gate_bias: float = 3.0) -> None:
        super().__init__(shape)
        check_setting("gate_bias", gate_bias, -20, 20)
        self.rotary = grid_rotary(shape, base)
        self.gates = nn.Linear(shape.width, 2)
        nn.init.normal_(self.gates.weight, std=INIT_STD)
        nn.init.constant_(self.gates.bias, gate_bias)

    def rotate(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> tuple[Tensor, Tensor]:
        keep, step = widened(self.gates(x)).sigmoid().unbind(-1)  # each [batch, time]
        self.log(f"rows_per_token/{self.shape.layer}", 1 - keep)
        after = torch.stack(((1 - keep).cumsum(-1), _recurrence(keep, step)), dim=-1)  # [batch, time, 2]
        return self.rotary(q, k, pad(after, (0, 0, 1, -1)))  # the first token is at row 0 and column 0


def _recurrence(keep: Tensor, step: Tensor) -> Tensor:
    """Return each value of column <- keep * column + step, from 0. Each round doubles the tokens that are covered."""
    covered = 1
    while covered < keep.shape[-1]:
        step = step + keep * pad(step, (covered, -covered))
        keep = keep * pad(keep, (covered, -covered))
        covered *= 2
    return step
