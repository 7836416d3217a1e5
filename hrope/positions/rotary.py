"""Rotary position encoding in which each coordinate rotates its own block of channel pairs, or planes."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from hrope.core.devices import widest_float
from hrope.core.errors import HropeError


def frequency_ladder(planes: int, base: float, top: float) -> Tensor:
    """The frequencies of one axis, fastest first. They are on the CPU even where the default device is meta."""
    return top * base ** (-torch.arange(planes, dtype=torch.float64, device="cpu") / max(planes, 1))


class Rotation:
    """The angles of one batch, computed once and applied in every layer."""

    def __init__(self, angles: Tensor, dtype: torch.dtype, lengths: Tensor | None = None) -> None:
        """angles: [..., 1, time, planes]. Each pair of channels is also multiplied by its entry of `lengths`."""
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)
        if lengths is not None:
            self.cos, self.sin = self.cos * lengths, self.sin * lengths
        # One complex product is the fastest form without a compiler. The compiler and MPS need real arithmetic.
        takes_complex = angles.device.type in ("cpu", "cuda") and not torch.compiler.is_compiling()
        self._turn = torch.complex(self.cos, self.sin) if takes_complex else None

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x [..., heads, time, head_dim]. Plane k is the channels 2k and 2k + 1."""
        self._check_shape(x)
        pairs = x.unflatten(-1, (-1, 2))
        if not torch.compiler.is_compiling() and self._turn is not None:
            pairs = pairs.to(torch.promote_types(x.dtype, self.cos.dtype))
            if _is_complex_layout(pairs):
                return torch.view_as_real(torch.view_as_complex(pairs) * self._turn).flatten(-2).to(x.dtype)
        first, second = pairs.unbind(-1)
        rotated = (first * self.cos - second * self.sin, first * self.sin + second * self.cos)
        return torch.stack(rotated, dim=-1).flatten(-2).to(x.dtype)

    def last(self, count: int) -> "Rotation":
        """The rotation of the last `count` tokens alone."""
        if count == self.cos.shape[-2]:
            return self
        part = copy.copy(self)
        part.cos, part.sin = self.cos[..., -count:, :], self.sin[..., -count:, :]
        part._turn = None if self._turn is None else self._turn[..., -count:, :]
        return part

    def _check_shape(self, x: Tensor) -> None:
        """Heads and batch rows may share their angles. Any other broadcast would multiply `x`, or misplace it."""
        *batch, _, time, planes = self.cos.shape
        rows = x.shape[-3 - len(batch) : -3]
        fits = x.ndim >= self.cos.ndim and x.shape[-2] == time and x.shape[-1] == 2 * planes
        if not fits or any(ours != 1 and ours != theirs for ours, theirs in zip(batch, rows, strict=True)):
            raise HropeError(
                f"Queries or keys of the shape {list(x.shape)} do not fit coords for {[*batch, time]} tokens and "
                f"head_dim={2 * planes}. Give [batch, heads, time, head_dim], and coords [batch, time, axes] with "
                "a row for each key."
            )


def _is_complex_layout(pairs: Tensor) -> bool:
    return pairs.stride(-1) == 1 and all(n % 2 == 0 for n in (pairs.storage_offset(), *pairs.stride()[:-1]))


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
        self.planes = list(planes if planes is not None else (total // 4, total // 4, total - 2 * (total // 4)))
        tops = [1.0] * len(self.planes) if tops is None else tops
        learnable = [learnable] * len(self.planes) if isinstance(learnable, bool) else learnable
        if not len(self.planes) == len(bases) == len(tops) == len(learnable):
            raise HropeError(f"planes, bases, tops and learnable each need {len(self.planes)} entries: one per axis.")
        if head_dim % 2 or min(self.planes) < 0 or sum(self.planes) > total:
            raise HropeError(f"The planes {self.planes} need an even head_dim of at least {2 * sum(self.planes)}.")

        ladders = [frequency_ladder(*axis) for axis in zip(self.planes, bases, tops, strict=True)]
        spare = total - sum(self.planes)
        axis_of_plane = [axis for axis, count in enumerate(self.planes) for _ in range(count)] + [0] * spare
        # These are no buffers, which `to_empty` and transformers' `from_pretrained` would leave uninitialised.
        self.fixed_frequencies = nn.functional.pad(torch.cat(ladders), (0, spare)).float()
        self.axis_of_plane = torch.tensor(axis_of_plane, device="cpu")
        self.lengths: Tensor | None = None  # what YaRN multiplies each pair by, while an analysis applies it
        # A learnable frequency is its fixed one times exp(log_scale): positive, and at first the same.
        learned = {str(axis): count for axis, count in enumerate(self.planes) if learnable[axis] and count}
        self.log_scales = nn.ParameterDict(
            {axis: nn.Parameter(torch.zeros(count, dtype=torch.float32)) for axis, count in learned.items()}
        )

    def frequencies(self) -> Tensor:
        """The frequency of each plane [head_dim / 2], in radians per unit of the plane's coordinate."""
        if not self.log_scales:
            return self.fixed_frequencies
        fixed = self.fixed_frequencies.to(next(self.log_scales.parameters()).device)
        blocks = fixed.split([*self.planes, len(fixed) - sum(self.planes)])
        return torch.cat(
            [b * self.log_scales[str(a)].exp() if str(a) in self.log_scales else b for a, b in enumerate(blocks)]
        )

    def rotation(self, coords: Tensor) -> Rotation:
        """The rotation for coords [batch, time, axes] or [time, axes], which may be fractional."""
        if coords.ndim < 2 or coords.shape[-1] != len(self.planes):
            raise HropeError(f"coords must be [batch, time, {len(self.planes)} axes], not {list(coords.shape)}.")
        device, exact = coords.device, widest_float(coords.device)
        angles = coords.to(exact)[..., self.axis_of_plane.to(device)] * self.frequencies().to(device, exact)
        return Rotation(angles.unsqueeze(-3), self.fixed_frequencies.dtype, self.lengths)

    def forward(self, queries: Tensor, keys: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        """queries, keys: [batch, heads, time, head_dim], whose numbers of heads may differ. coords are the keys'.

        If there are fewer queries than keys, as in decoding, they are those of the last positions.
        """
        rotate = self.rotation(coords)
        keys = rotate(keys)
        if queries.ndim > 2 and (earlier := keys.shape[-2] - queries.shape[-2]) > 0:
            rotate = self.rotation(coords[..., earlier:, :])
        return rotate(queries), keys

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to its device, but not to half precision, which would round the frequencies."""

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if tensor.is_meta:  # `to_empty` gives memory to the learnable frequencies, which start as the fixed ones
                converted.zero_()
            return tensor.to(converted.device) if converted.itemsize < 4 else converted

        if not (target := convert(self.fixed_frequencies)).is_meta:
            self.fixed_frequencies = self.fixed_frequencies.to(target)
            self.axis_of_plane = self.axis_of_plane.to(target.device)
        return super()._apply(convert, recurse)
