"""The hierarchical rotary encoding, in which each coordinate rotates its own block of channel pairs."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from hrope.config import ModelSettings
from hrope.encodings.interface import UNROTATED, Coords, Encoding, Rotation, Shape
from hrope.encodings.rotary import HierarchicalRotary


class Axial(Encoding):
    """The encoding of `hierarchical`, its controls, `rope` and grafts. `model.axes` gives its blocks."""

    shared = True

    def __init__(self, shape: Shape, settings: ModelSettings, auto_bases: Mapping[str, float]) -> None:
        super().__init__(shape)
        self.axes = tuple(settings.axes)
        self.planes = settings.planes
        self.rotated = [name for name in self.axes if settings.sees(name)]
        axes = settings.axes.items()
        self.rotary = HierarchicalRotary(
            shape.head_dim,
            self.planes,
            bases=[auto_bases[name] if axis.base == "auto" else axis.base for name, axis in axes],
            tops=[axis.top if name in self.rotated else 0.0 for name, axis in axes],
            learnable=[axis.learnable and name in self.rotated for name, axis in axes],
        )

    def rotation(self, coords: Coords) -> Rotation:
        return self.rotary.rotation(torch.stack([coords[axis] for axis in self.axes], dim=-1))

    def frequencies(self) -> dict[str, Tensor]:
        blocks = self.rotary.frequencies()[: sum(self.planes)].detach().split(self.planes)
        return {name: block for name, block in zip(self.axes, blocks, strict=True) if name in self.rotated}

    def channel_axes(self) -> list[str]:
        names = [axis if axis in self.rotated else UNROTATED for axis in self.axes]
        channels = [name for name, planes in zip(names, self.planes, strict=True) for _ in range(2 * planes)]
        return channels + [UNROTATED] * (self.shape.head_dim - len(channels))


def unwrapped_base(planes: int, top: float, span: int) -> float:
    """Return the smallest base, from 2 up, at which the slowest plane makes at most half a turn over `span`."""
    return max(2.0, (top * span / math.pi) ** (planes / max(planes - 1, 1)))
