"""Rotary position embedding (Su et al. 2021), as a base class for encodings that add something to it."""

from torch import Tensor

from hrope.encodings.interface import UNROTATED, Coords, Encoding, Rotation, Shape
from hrope.encodings.rotary import HierarchicalRotary


class Rope(Encoding):
    """Rotates every pair of channels by the token coordinate. Pair `k` is the channels `2k` and `2k + 1`."""

    def __init__(self, shape: Shape, base: float = 10_000) -> None:
        super().__init__(shape)
        self.rotary = HierarchicalRotary(shape.head_dim, planes=[shape.head_dim // 2], bases=[base])

    def rotation(self, coords: Coords) -> Rotation:
        return self.rotary.rotation(coords["token"][..., None])

    def frequencies(self) -> dict[str, Tensor]:
        return {"token": self.rotary.frequencies()[: sum(self.rotary.planes)]}

    def channel_axes(self) -> list[str]:
        rotated = 2 * sum(self.rotary.planes)  # a subclass may rotate fewer pairs
        return ["token"] * rotated + [UNROTATED] * (self.shape.head_dim - rotated)
