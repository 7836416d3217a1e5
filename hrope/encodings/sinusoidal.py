"""Fixed absolute positions (Vaswani et al. 2017)."""

import math

import torch
from torch import Tensor

from hrope.encodings.interface import INIT_STD, Coords, Shape
from hrope.encodings.nope import Nope
from hrope.encodings.rotary import frequency_ladder


class Sinusoidal(Nope):
    """Adds sines and cosines of the position to the token embeddings."""

    axes = ("token",)

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.ladder = frequency_ladder(shape.width // 2, 10_000, 1).tolist()  # no buffer: .to() would round it

    def embed(self, coords: Coords) -> Tensor:
        positions = coords["token"][..., None].float()
        angles = positions * positions.new_tensor(self.ladder)
        # At amplitude 1 the table would drown token embeddings of our initial size.
        return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2) * (INIT_STD * math.sqrt(2))
