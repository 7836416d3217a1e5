"""Polar coordinate position embedding, PoPE (Gopalakrishnan et al. 2025)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from hrope.encodings.common import check_setting, widened
from hrope.encodings.interface import Coords, Encoding, Shape
from hrope.encodings.rotary import HierarchicalRotary


class Pope(Encoding):
    """Makes each channel a complex number, whose magnitude is the content and whose phase is the position.

    Queries and keys become twice as wide. Each head learns an offset of each channel's phase, from -2 pi to 0.
    """

    def __init__(self, shape: Shape, base: float = 10_000) -> None:
        super().__init__(shape)
        check_setting("base", base, 1, 1e12)
        self.rotary = HierarchicalRotary(2 * shape.head_dim, planes=[shape.head_dim], bases=[base])
        self.offset = nn.Parameter(torch.zeros(shape.heads, shape.head_dim))

    def rotate(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> tuple[Tensor, Tensor]:
        # The offsets start at their upper bound, where they must get a gradient.
        offset = widened(self.offset).where(self.offset <= 0, 0).clamp(min=-2 * math.pi)[:, None]
        rotation = self.rotary.rotation(coords["token"][..., None])
        # On older macOS, softplus scrambles a tensor that is not contiguous.
        query = softplus(widened(q).contiguous())
        key = softplus(widened(k).contiguous())
        query = torch.stack((query * offset.cos(), -query * offset.sin()), dim=-1).flatten(-2)
        key = torch.stack((key, torch.zeros_like(key)), dim=-1).flatten(-2)
        return rotation(query).to(q.dtype), rotation(key).to(k.dtype)

    def frequencies(self) -> dict[str, Tensor]:
        return {"token": self.rotary.frequencies()}
