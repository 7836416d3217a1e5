"""What a position encoding is. hrope's own encodings and a user's have this same interface."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from hrope.positions.rotary import Rotation

Coords = dict[str, Tensor]  # for each axis that the encoding declares, its coordinates [batch, time]
UNROTATED = "unrotated"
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


class Encoding(nn.Module):
    """A position encoding. Override any of `embed`, `rotate` and `logits`; this class itself adds no position.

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

    axes: tuple[str, ...] = ("token",)  # the coordinates that it reads
    shared: ClassVar[bool] = False  # whether all layers use one instance, and so the same parameters
    decays: ClassVar[bool] = False  # whether its matrices get weight decay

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
        logits, bias = (q / math.sqrt(self.shape.head_dim)) @ k.mT, self.bias(coords)
        return logits if bias is None else logits + bias

    def rotation(self, coords: Coords) -> Rotation | None:
        """Return the rotation that `rotate` applies to both queries and keys."""
        return None

    def bias(self, coords: Coords) -> Tensor | None:
        """Return [batch, heads, time, time] for `logits` to add. The batch and the heads may have size 1."""
        return None

    def frequencies(self) -> dict[str, Tensor]:
        """Return the rotary frequencies of each axis that has some. The `geometry` analysis needs them."""
        return {}

    def channel_axes(self) -> list[str] | None:
        """Name the axis that rotates each channel, or "unrotated". `run.scores` then splits the logits by axis."""
        return None


def overrides(encoding: Encoding, method: str) -> bool:
    """Whether an encoding's class has its own version of one of `Encoding`'s methods."""
    return getattr(type(encoding), method) is not getattr(Encoding, method)
