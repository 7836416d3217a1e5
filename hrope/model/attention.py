"""Causal attention under any position encoding. Training, the analyses and the explorer all come through here."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hrope.encodings.interface import Coords, Encoding, overrides
from hrope.model.kernels import causal_attention
from hrope.positions.rotary import Rotation


class Logits(NamedTuple):
    """One layer's attention logits. They stay factors, unless the encoding has formed them itself."""

    queries: Tensor  # [batch, heads, queries, channels], rotated and scaled
    keys: Tensor
    bias: Tensor | None = None  # [batch, heads, queries, keys], added to their product
    formed: Tensor | None = None  # [batch, heads, queries, keys], in place of all that
    unrotated: tuple[Tensor, Tensor] | None = None  # the queries and keys before the encoding saw them
    is_rotated: bool = True  # false in a layer whose encoding gives no rotation

    def block(self, rows: slice = slice(None), keys: int | None = None) -> Tensor:
        """Return a new tensor with the logits of the queries in `rows` for the first `keys` keys, without a mask."""
        if self.formed is not None:
            return self.formed[:, :, rows, :keys].to(self.queries.dtype, copy=True)
        logits = self.queries[:, :, rows] @ self.keys[:, :, :keys].mT
        return logits if self.bias is None else logits.add_(self.bias[:, :, rows, :keys])


# Takes over a layer's attention: from its logits and values to what the queries read. It may return None in the
# last layer, whose output then means nothing.
Observer = Callable[[Logits, Tensor], Tensor | None]


class Positions(NamedTuple):
    """An encoding with a batch's coordinates, and what follows from those alone. Layers that share it share this."""

    encoding: Encoding
    coords: Coords
    rotation: Rotation | None
    bias: Tensor | None  # with -inf for later keys where attention is fused


def allows_cache(encoding: Encoding) -> bool:
    """Whether later tokens can be run alone. `rotate` and `logits` are promised whole windows, so they rule it out."""
    return not (overrides(encoding, "rotate") or overrides(encoding, "logits"))


def named_coords(encoding: Encoding, axes: Sequence[str], coords: Tensor) -> Coords:
    """Pick the columns that an encoding declares. Whole numbers become integers, which can index a table."""
    columns = {axis: coords[..., axes.index(axis)] for axis in encoding.axes}
    if not coords.is_floating_point():
        return columns
    return {axis: column if column.frac().any() else column.long() for axis, column in columns.items()}


def prepare(encoding: Encoding, coords: Coords, queries: int, is_fused: bool) -> Positions:
    """Compute the rotation and the bias from a whole window's coordinates, for its last `queries` tokens."""
    rotation = None if overrides(encoding, "rotate") else encoding.rotation(coords)
    bias = None if overrides(encoding, "logits") else encoding.bias(coords)
    if bias is not None:
        time = bias.shape[-1]
        bias = bias[(None,) * (4 - bias.ndim)].expand(-1, -1, time, -1)
        bias = mask_later_keys(bias) if is_fused else bias[:, :, time - queries :]
    return Positions(encoding, coords, rotation and rotation.last(queries), bias)


def mask_later_keys(logits: Tensor) -> Tensor:
    """The queries are those of the last keys. A fill, unlike a sum, also removes any NaN above the diagonal."""
    queries, keys = logits.shape[-2:]
    later = torch.ones(queries, keys, dtype=torch.bool, device=logits.device).triu(keys - queries + 1)
    return logits.masked_fill(later, -math.inf)


def attend(
    q: Tensor, k: Tensor, v: Tensor, x: Tensor, positions: Positions, observer: Observer | None
) -> Tensor | None:
    """Return what the queries read: [batch, heads, time, head_dim]. `x` is the layer's normalised input."""
    encoding, coords, rotation, bias = positions
    scale = q.shape[-1] ** -0.5
    if overrides(encoding, "rotate"):
        queries, keys = (part.to(v.dtype) for part in encoding.rotate(q, k, x, coords))
    else:
        queries, keys = (q, k) if rotation is None else (rotation(q), rotation(k))
    formed = encoding.logits(queries, keys, x, coords) if overrides(encoding, "logits") else None

    if observer is not None:
        return observer(Logits(queries * scale, keys, bias, formed, (q, k), queries is not q), v)
    if formed is not None:
        return mask_later_keys(formed).softmax(dim=-1, dtype=torch.float32).to(v.dtype) @ v
    return causal_attention(queries, keys, v, bias, scale)
