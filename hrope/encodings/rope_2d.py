"""2D-RoPE (Wen et al. 2026), with a paragraph as a row of the grid."""

import torch

from hrope.encodings.common import check_setting, index_in_segment
from hrope.encodings.interface import Coords, Encoding, Rotation, Shape
from hrope.encodings.rotary import HierarchicalRotary


def grid_rotary(shape: Shape, base: float) -> HierarchicalRotary:
    """Return the rotary blocks of a row and of a column, which get half of a head each."""
    check_setting("base", base, 1, 1e12)
    if shape.head_dim % 4:
        raise ValueError(f"model.width / model.heads should be a multiple of 4, but is {shape.head_dim}")
    return HierarchicalRotary(shape.head_dim, planes=[shape.head_dim // 4] * 2, bases=[base] * 2)


class Rope2d(Encoding):
    """Rotates half of the pairs of channels by the paragraph, and half by the token's index in that paragraph.

    Both come from the paragraph coordinate, so a control with random paragraphs sees nothing of the true ones. It
    reports no frequencies: displacing that coordinate also starts a paragraph, which moves the other half too.
    """

    axes = ("paragraph",)
    shared = True

    def __init__(self, shape: Shape, base: float = 100) -> None:
        super().__init__(shape)
        self.rotary = grid_rotary(shape, base)

    def rotation(self, coords: Coords) -> Rotation:
        paragraph = coords["paragraph"]
        return self.rotary.rotation(torch.stack((paragraph, index_in_segment(paragraph).to(paragraph.dtype)), dim=-1))

    def channel_axes(self) -> list[str]:
        return ["paragraph"] * (self.shape.head_dim // 2) + ["token"] * (self.shape.head_dim // 2)
