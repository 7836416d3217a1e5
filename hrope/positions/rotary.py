"""Rotary position encoding with a separate block of planes for each coordinate."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from hrope.core.devices import widest_float
from hrope.core.errors import HropeError


def frequency_ladder(planes: int, base: float, top: float) -> Tensor:
    return top * base ** (-torch.arange(planes, dtype=torch.float64) / max(planes, 1))


class Rotation:
    """The angles of one batch, computed once and applied in every layer."""

    def __init__(self, angles: Tensor, dtype: torch.dtype) -> None:
        """angles: [..., 1, time, planes]"""
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)
        # One complex product is the fastest form without a compiler. The compiler and MPS need real arithmetic.
        takes_complex = angles.device.type in ("cpu", "cuda") and not torch.compiler.is_compiling()
        self._turn = torch.complex(self.cos, self.sin) if takes_complex else None

    def __call__(self, x: Tensor) -> Tensor:
        """x: [..., heads, time, head_dim]. Plane k is the channels 2k and 2k + 1."""
        pairs = x.unflatten(-1, (-1, 2))
        if not torch.compiler.is_compiling() and self._turn is not None:
            pairs = pairs.to(torch.promote_types(x.dtype, self.cos.dtype))
            if _is_complex_layout(pairs):
                return torch.view_as_real(torch.view_as_complex(pairs) * self._turn).flatten(-2).to(x.dtype)
        first, second = pairs.unbind(-1)
        rotated = (first * self.cos - second * self.sin, first * self.sin + second * self.cos)
        return torch.stack(rotated, dim=-1).flatten(-2).to(x.dtype)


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

    fixed_frequencies: Tensor
    axis_of_plane: Tensor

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
        self.register_buffer("fixed_frequencies", torch.cat([*ladders, torch.zeros(spare)]).float(), persistent=False)
        self.register_buffer("axis_of_plane", torch.tensor(axis_of_plane), persistent=False)
        # A learnable frequency is its fixed one times exp(log_scale): positive, and at first the same.
        self.log_scales = nn.ParameterDict(
            {str(a): nn.Parameter(torch.zeros(n)) for a, n in enumerate(self.planes) if learnable[a] and n}
        )

    def frequencies(self) -> Tensor:
        """[head_dim / 2], in radians per unit of the plane's coordinate."""
        if not self.log_scales:
            return self.fixed_frequencies
        blocks = self.fixed_frequencies.split([*self.planes, len(self.fixed_frequencies) - sum(self.planes)])
        return torch.cat(
            [b * self.log_scales[str(a)].exp() if str(a) in self.log_scales else b for a, b in enumerate(blocks)]
        )

    def rotation(self, coords: Tensor) -> Rotation:
        """coords: [batch, time, axes] or [time, axes], whole or fractional."""
        if coords.shape[-1] != len(self.planes):
            raise HropeError(f"coords must end in {len(self.planes)} axes, but have the shape {list(coords.shape)}.")
        exact = widest_float(coords.device)
        angles = coords.to(exact)[..., self.axis_of_plane] * self.frequencies().to(exact)
        return Rotation(angles.unsqueeze(-3), self.fixed_frequencies.dtype)

    def forward(self, queries: Tensor, keys: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        """queries, keys: [batch, heads, time, head_dim]. Their numbers of heads may differ."""
        rotate = self.rotation(coords)
        return rotate(queries), rotate(keys)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to its device, but not to half precision, which would round the frequencies."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.is_floating_point() and moved.itemsize < 4 else moved

        return super()._apply(move, recurse)
