"""Rotary blocks, in which each coordinate rotates its own pairs of channels, and their scaling for a longer text.

A pair of channels is called a plane.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Literal, Self

import torch
from torch import Tensor, nn

from hrope.core.devices import widest_float
from hrope.core.errors import HropeError
from hrope.encodings.interface import Encoding, Rotation

Scaling = Literal["ntk", "yarn"]
# YaRN keeps a plane that turns more than _FAST_TURNS times over the trained span. It slows a plane that turns fewer
# than _SLOW_TURNS times by the whole factor, and blends the two in between.
_FAST_TURNS = 32
_SLOW_TURNS = 1


def frequency_ladder(planes: int, base: float, top: float) -> Tensor:
    """Return the frequencies of one axis, fastest first. They are on the CPU even where the default device is meta."""
    return top * base ** (-torch.arange(planes, dtype=torch.float64, device="cpu") / max(planes, 1))


class HierarchicalRotary(nn.Module):
    """Rotates queries and keys, each block of planes by its own coordinate.

    Axis `a` gets the next `planes[a]` planes, with the frequencies `tops[a] * bases[a] ** (-k / n)`.
    Planes that are left over, or whose `top` is 0, are not rotated. By default the axes are
    paragraph, sentence and token, with a quarter, a quarter and a half of the head.

    >>> queries = keys = torch.ones(1, 2, 5, 64)  # [batch, heads, time, head_dim]
    >>> hrope.HierarchicalRotary(head_dim=64)(queries, keys, coords=torch.zeros(1, 5, 3))[0].equal(queries)
    True
    """

    def __init__(
        self,
        head_dim: int,
        planes: Sequence[int] | None = None,
        bases: Sequence[float] = (100, 100, 10_000),
        tops: Sequence[float] | None = None,
        learnable: bool | Sequence[bool] = False,
    ) -> None:
        super().__init__()
        total = head_dim // 2
        if planes is None:
            planes = (total // 4, total // 4, total - 2 * (total // 4))
        if tops is None:
            tops = [1.0] * len(planes)
        if isinstance(learnable, bool):
            learnable = [learnable] * len(planes)
        if not len(planes) == len(bases) == len(tops) == len(learnable):
            raise HropeError(f"planes, bases, tops and learnable each need {len(planes)} entries: one per axis.")
        self.planes = list(planes)
        spare = total - sum(planes)
        if head_dim % 2 or min(planes) < 0 or spare < 0:
            raise HropeError(f"The planes {self.planes} need an even head_dim of at least {2 * sum(planes)}.")

        ladders = list(map(frequency_ladder, planes, bases, tops))
        axis_of_plane = [axis for axis, count in enumerate(planes) for _ in range(count)] + [0] * spare
        # These are not buffers, which `to_empty` and transformers' `from_pretrained` would leave uninitialised.
        self.fixed_frequencies = nn.functional.pad(torch.cat(ladders), (0, spare)).float()
        self.axis_of_plane = torch.tensor(axis_of_plane, device="cpu")
        self.amplitudes = torch.ones_like(self.fixed_frequencies)  # what each plane is multiplied by, under YaRN
        # A learnable frequency is the fixed one times exp(log_scale), so it starts there and stays positive.
        self.log_scales = nn.ParameterDict()
        for axis, count in enumerate(planes):
            if learnable[axis] and count:
                self.log_scales[str(axis)] = nn.Parameter(torch.zeros(count, dtype=torch.float32))

    def frequencies(self) -> Tensor:
        """Return the frequency of each plane [head_dim / 2], in radians per unit of the plane's coordinate."""
        if not self.log_scales:
            return self.fixed_frequencies
        fixed = self.fixed_frequencies.to(next(self.log_scales.parameters()).device)
        blocks = list(fixed.split([*self.planes, len(fixed) - sum(self.planes)]))
        for axis, log_scale in self.log_scales.items():
            blocks[int(axis)] = blocks[int(axis)] * log_scale.exp()
        return torch.cat(blocks)

    def rotation(self, coords: Tensor) -> Rotation:
        """Return the rotation for coords [batch, time, axes] or [time, axes], which may be fractional."""
        if coords.ndim < 2 or coords.shape[-1] != len(self.planes):
            raise HropeError(f"coords must be [batch, time, {len(self.planes)} axes], not {list(coords.shape)}.")
        device = coords.device
        exact = widest_float(device)
        angles = coords.to(exact)[..., self.axis_of_plane.to(device)] * self.frequencies().to(device, exact)
        angles = angles.unsqueeze(-3)  # for the heads
        cos = angles.cos().to(self.fixed_frequencies.dtype)
        sin = angles.sin().to(cos.dtype)
        amplitudes = self.amplitudes.to(device)
        return Rotation(cos * amplitudes, sin * amplitudes)

    def forward(self, queries: Tensor, keys: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate queries and keys [batch, heads, time, head_dim], whose numbers of heads may differ.

        `coords` has a row for each key. If there are fewer queries than keys, as in decoding, the queries are those
        of the last positions.
        """
        rotation = self.rotation(coords)
        keys = rotation(keys)
        if queries.ndim > 2:
            rotation = rotation.last(queries.shape[-2])
        return rotation(queries), keys

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to its device, but not to half precision, which would round the frequencies."""

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if tensor.is_meta:  # `to_empty` gives memory to the learnable frequencies, which start as the fixed ones
                converted.zero_()
            return tensor.to(converted.device) if converted.itemsize < 4 else converted

        target = convert(self.fixed_frequencies)
        if not target.is_meta:
            self.fixed_frequencies = self.fixed_frequencies.to(target)
            self.amplitudes = self.amplitudes.to(target)
            self.axis_of_plane = self.axis_of_plane.to(target.device)
        return super()._apply(convert, recurse)


def scaled_frequencies(frequencies: Tensor, scaling: Scaling, factor: float, span: float) -> Tensor:
    """Return one axis's frequencies, fastest first, for `factor` times the `span` of coordinates seen in training.

    NTK-aware scaling and YaRN (Peng et al. 2023) both leave the fastest planes alone, and slow the slowest by the
    whole factor.
    """
    count = len(frequencies)
    index = torch.arange(count).to(frequencies)
    fastest, slowest = frequencies[[0, -1]].tolist()
    if not fastest > slowest:
        return frequencies / factor
    if scaling == "ntk":
        return frequencies / factor ** (index / (count - 1))

    def plane_with(turns: int) -> float:
        return (count - 1) * math.log(fastest * span / (2 * math.pi * turns)) / math.log(fastest / slowest)

    first = max(0, math.floor(plane_with(_FAST_TURNS)))
    last = min(math.ceil(plane_with(_SLOW_TURNS)), 2 * count - 1)
    return frequencies.lerp(frequencies / factor, ((index - first) / max(last - first, 1e-3)).clamp(0, 1))


def scalable_blocks(encoding: Encoding) -> dict[HierarchicalRotary, dict[str, Tensor]]:
    """Return the module whose frequencies can be scaled, with the indices of each axis's planes; or nothing.

    The encoding must have a single HierarchicalRotary, whose rotating blocks match `encoding.frequencies()` in order.
    """
    rotaries = [module for module in encoding.modules() if isinstance(module, HierarchicalRotary)]
    if len(rotaries) != 1:
        return {}
    rotary = rotaries[0]
    blocks = torch.arange(sum(rotary.planes)).split(rotary.planes)
    rotating = [planes for planes in blocks if rotary.fixed_frequencies[planes].any()]
    frequencies = encoding.frequencies()
    if not rotating or list(map(len, rotating)) != list(map(len, frequencies.values())):
        return {}
    return {rotary: dict(zip(frequencies, rotating, strict=True))}


def extend(encodings: Iterable[Encoding], scaling: Scaling, factor: float, spans: Mapping[str, float]) -> ExitStack:
    """Scale the frequencies of the axes in `spans`, until the result is exited. `encodings` may repeat a shared one."""
    undo = ExitStack()
    scalable = {rotary: blocks for encoding in encodings for rotary, blocks in scalable_blocks(encoding).items()}
    for rotary, blocks in scalable.items():
        frequencies = rotary.frequencies().detach()
        for name in ("fixed_frequencies", "amplitudes"):
            undo.callback(setattr, rotary, name, getattr(rotary, name))
            setattr(rotary, name, getattr(rotary, name).clone())
        for axis in blocks.keys() & spans:
            planes = blocks[axis]
            scaled = scaled_frequencies(frequencies[planes], scaling, factor, spans[axis])
            rotary.fixed_frequencies[planes] *= scaled / frequencies[planes]
            if scaling == "yarn":  # which also sharpens the attention
                rotary.amplitudes[planes] *= 1 + 0.1 * math.log(factor)
    return undo


def interpolation_scale(trained: int, length: int) -> float:
    """Return what coordinates are multiplied by, so that `length` tokens span what `trained` tokens did."""
    return min(1.0, (trained - 1) / (length - 1))
