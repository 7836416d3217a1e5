"""Bilevel position encoding, BiPE (He et al. 2024), in its rotary form."""

import torch
from torch import Tensor, nn

from hrope.encodings.common import check_setting, index_in_segment
from hrope.encodings.interface import INIT_STD, Coords, Encoding, Rotation, Shape
from hrope.encodings.rotary import HierarchicalRotary


class Bipe(Encoding):
    """Adds a learned vector for a token's index in its sentence, and rotates by the index of the sentence.

    Both come from the sentence coordinate, so a control with random sentences sees nothing of the true ones. It
    reports no frequencies: displacing that coordinate also starts a sentence, which is more than a rotation.
    """

    axes = ("sentence",)
    shared = True

    def __init__(self, shape: Shape, base: float = 10_000) -> None:
        super().__init__(shape)
        check_setting("base", base, 1, 1e12)
        self.rotary = HierarchicalRotary(shape.head_dim, planes=[shape.head_dim // 2], bases=[base])
        self.table = nn.Parameter(torch.empty(shape.context, shape.width).normal_(std=INIT_STD))

    def embed(self, coords: Coords) -> Tensor:
        """A sentence that is longer than a training window repeats the table's last row."""
        return nn.functional.embedding(index_in_segment(coords["sentence"]).clamp(max=len(self.table) - 1), self.table)

    def rotation(self, coords: Coords) -> Rotation:
        return self.rotary.rotation(coords["sentence"][..., None])

    def channel_axes(self) -> list[str]:
        return ["sentence"] * self.shape.head_dim
