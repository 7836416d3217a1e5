"""What a position encoding is. hrope's own encodings and a user's have this same interface."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hrope.core.errors import HropeError
from hrope.encodings.auxiliary import ADDED_LOSS, hand_over

Coords = dict[str, Tensor]  # for each axis that the encoding declares, its coordinates [batch, time]
UNROTATED = "unrotated"  # what `channel_axes` calls a channel that no axis rotates
INIT_STD = 0.02  # of the transformer's initial weights, and so of its token embeddings


@dataclass(frozen=True)
class Shape:
    """The size of the model that an encoding serves, and which of its layers this instance is for."""

    layer: int  # counted from 0; a shared encoding gets 0
    layers: int
    heads: int
    head_dim: int
    width: int  # of the residual stream
    context: int  # the tokens in a training window


class Rotation:
    """The rotation of one batch's queries and keys. Layers with the same encoding reuse it."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        """`cos` and `sin` are [..., 1, time, planes]. Plane k is the pair of channels 2k and 2k + 1."""
        self.cos = cos
        self.sin = sin
        # One complex product is the fastest form without a compiler. The compiler and MPS need real arithmetic.
        takes_complex = cos.device.type in ("cpu", "cuda") and not torch.compiler.is_compiling()
        self._complex = torch.complex(cos, sin) if takes_complex else None

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x [..., heads, time, head_dim]."""
        self._check_shape(x)
        pairs = x.unflatten(-1, (-1, 2))
        if not torch.compiler.is_compiling() and self._complex is not None:
            pairs = pairs.to(torch.promote_types(x.dtype, self.cos.dtype))
            # Only memory with this layout can be viewed as complex numbers.
            if pairs.stride(-1) == 1 and all(n % 2 == 0 for n in (pairs.storage_offset(), *pairs.stride()[:-1])):
                return torch.view_as_real(torch.view_as_complex(pairs) * self._complex).flatten(-2).to(x.dtype)
        first, second = pairs.unbind(-1)
        rotated = (first * self.cos - second * self.sin, first * self.sin + second * self.cos)
        return torch.stack(rotated, dim=-1).flatten(-2).to(x.dtype)

    def last(self, count: int) -> "Rotation":
        """Return the rotation of the last `count` tokens alone."""
        if count == self.cos.shape[-2]:
            return self
        return Rotation(self.cos[..., -count:, :], self.sin[..., -count:, :])

    def _check_shape(self, x: Tensor) -> None:
        """Heads and batch rows may share their angles. Any other broadcast would multiply `x`, or misplace it."""
        *batch, _, time, planes = self.cos.shape
        rows = x.shape[-3 - len(batch) : -3]
        fits = x.ndim >= self.cos.ndim and x.shape[-2:] == (time, 2 * planes)
        if not fits or any(ours != 1 and ours != theirs for ours, theirs in zip(batch, rows, strict=True)):
            raise HropeError(
                f"Queries or keys of the shape {list(x.shape)} do not fit coords for {[*batch, time]} tokens and "
                f"head_dim={2 * planes}. Give [batch, heads, time, head_dim], and coords [batch, time, axes] with "
                "a row for each key."
            )


class Encoding(nn.Module):
    """A position encoding. Override any of `embed`, `rotate`, `logits` and `mask`; this class adds no position.

    The methods always get whole windows. `q` and `k` are [batch, heads, time, head_dim], `x` is the layer's
    normalised input [batch, time, width], and `coords` maps each of `axes` to [batch, time].

    Where a rotation or a bias depends on the coordinates alone, override `rotation` or `bias` instead. Attention
    then stays fused, a shared encoding computes them once for all layers, and the analyses can use a KV cache.

    >>> class Recency(hrope.Encoding):
    ...     def bias(self, coords):
    ...         return 0.1 * (coords["token"][:, None, None, :] - coords["token"][:, None, :, None])
    >>> Recency.axes
    ('token',)
    """

    axes: tuple[str, ...] = ("token",)  # the coordinates that the encoding reads
    shared: ClassVar[bool] = False  # whether all layers use one instance, and so the same parameters
    decays: ClassVar[bool] = False  # whether the encoding's matrices get weight decay

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def embed(self, coords: Coords) -> Tensor | None:
        """Return [batch, time, width] to add to the token embeddings. Only the first layer's instance is asked."""
        return None

    def rotate(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> tuple[Tensor, Tensor]:
        """Return new queries and keys, which may have more channels. Attention stays fused."""
        rotation = self.rotation(coords)
        return (q, k) if rotation is None else (rotation(q), rotation(k))

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        """Return the attention logits [batch, heads, time, time] of the rotated `q` and `k`, without a causal mask."""
        logits = (q / math.sqrt(self.shape.head_dim)) @ k.mT
        bias = self.bias(coords)
        return logits if bias is None else logits + bias

    def rotation(self, coords: Coords) -> Rotation | None:
        """Return the rotation that `rotate` applies to both queries and keys."""
        return None

    def bias(self, coords: Coords) -> Tensor | None:
        """Return [batch, heads, time, time] for `logits` to add. The batch and the heads may have size 1."""
        return None

    def mask(self, coords: Coords) -> Tensor | None:
        """Return [batch or 1, time, time], true where a query may see a key. hrope adds the causal mask."""
        return None

    def log(self, name: str, value: Tensor | float) -> None:
        """From any of the methods above, give metrics.csv the column `name`, with the mean of `value` in training."""
        hand_over(name, torch.as_tensor(value).detach())

    def add_loss(self, value: Tensor) -> None:
        """From any of the methods above, add the mean of `value` to the loss that is trained on.

        No reported loss includes it. It may read an example's later tokens, but not the batch's other examples.
        """
        hand_over(ADDED_LOSS, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Many attention modules keep their causal mask in a buffer named `mask`, which then replaces the method."""
        if name == "mask":
            self._buffers[name] = tensor
            setattr(type(self), name, property(lambda encoding: encoding._buffers[name]))
        super().register_buffer(name, tensor, persistent)

    def frequencies(self) -> dict[str, Tensor]:
        """Return the rotary frequencies of each axis that has some. The `geometry` analysis needs them."""
        return {}

    def channel_axes(self) -> list[str] | None:
        """Name the axis that rotates each channel, or "unrotated". `run.scores` then splits the logits by axis."""
        return None


def overrides(encoding: Encoding, method: str) -> bool:
    """Whether an encoding's class has its own version of one of `Encoding`'s methods."""
    return getattr(type(encoding), method) is not getattr(Encoding, method)
