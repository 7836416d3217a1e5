"""Attention with linear biases (Press et al. 2022)."""

import math

from torch import Tensor

from hrope.encodings.interface import Coords, Shape
from hrope.encodings.nope import Nope


class Alibi(Nope):
    """Lowers each attention logit in proportion to the distance, with a fixed slope for each head."""

    axes = ("token",)

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        # For a number of heads that is no power of two, the slopes of twice as many fill the gaps.
        whole = 2 ** int(math.log2(shape.heads))
        self.slopes = [2 ** (-8 * (head + 1) / whole) for head in range(whole)]
        self.slopes += [2 ** (-4 * (2 * head + 1) / whole) for head in range(shape.heads - whole)]

    def bias(self, coords: Coords) -> Tensor:
        distance = (coords["token"][:, None, :, None] - coords["token"][:, None, None, :]).float()
        return -distance.new_tensor(self.slopes)[:, None, None] * distance
