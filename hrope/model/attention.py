"""Causal attention under any position encoding.

`prepare` asks the encoding for a batch's rotation, bias and mask, and `attend` applies them in one layer.
`plain_attention` is the reference: capturing, decoding, the audit and the explorer call it. Training calls
`causal_attention`, which picks the fastest of the equivalent forms at the end of this file.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hrope.encodings.auxiliary import Collector
from hrope.encodings.interface import Coords, Encoding, Rotation, overrides
from hrope.model.kernels import is_cpu_bfloat16, is_eager_cpu
from hrope.model.padding import Padding

CPU_QUERY_BLOCK = 128  # a block of queries needs only the keys up to its end, which skips most of the masked half
_TINY_WINDOW = 64  # up to this length, as on a task, plain products are faster than torch's CPU kernel
_KEY_BLOCK = 512  # torch's CPU kernel skips masked keys only in whole blocks of this size


def _later_keys(logits: Tensor) -> Tensor:
    """Return [queries, keys], true where a key comes after its query. The queries are those of the last tokens."""
    queries, keys = logits.shape[-2:]
    return logits.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


def mask_later_keys(logits: Tensor) -> Tensor:
    """Apply the causal mask. A fill, unlike a sum, also removes any NaN above the diagonal."""
    return logits.masked_fill(_later_keys(logits), -math.inf)


def attention_weights(logits: Tensor) -> Tensor:
    """Turn masked logits [..., queries, keys] into weights. Each query's weights sum to 1."""
    return logits.softmax(dim=-1)


def plain_attention(logits: Tensor, values: Tensor) -> Tensor:
    """The reference attention: masked logits [..., queries, keys] average the values [..., keys, head_dim]."""
    return attention_weights(logits).to(values.dtype) @ values


def for_each_head(grouped: Tensor, heads: int) -> Tensor:
    """With grouped queries, give each head a copy of its group's keys or values [batch, groups, time, head_dim]."""
    groups = grouped.shape[1]
    return grouped if groups == heads else grouped.repeat_interleave(heads // groups, dim=1)


class Logits(NamedTuple):
    """One layer's attention logits. They are kept as queries and keys, which are far smaller than their product."""

    queries: Tensor  # [batch, heads, queries, channels], rotated and scaled
    keys: Tensor  # [batch, heads, keys, channels], rotated
    bias: Tensor | None = None  # [batch, heads, queries, keys], added to the product
    formed: Tensor | None = None  # [batch, heads, queries, keys] from the encoding's own `logits`, in place of both
    unrotated: tuple[Tensor, Tensor] | None = None  # the queries and keys before the encoding saw them
    is_rotated: bool = True  # false in a layer whose encoding gives no rotation
    hidden: Tensor | None = None  # [batch, 1, queries, keys], true where a mask other than the causal one hides a key

    def block(self, rows: slice = slice(None), keys: int | None = None) -> Tensor:
        """Return a new tensor with the logits of the queries in `rows` for the first `keys` keys, without a mask."""
        if self.formed is not None:
            return self.formed[:, :, rows, :keys].to(self.queries.dtype, copy=True)
        logits = self.queries[:, :, rows] @ self.keys[:, :, :keys].mT
        return logits if self.bias is None else logits.add_(self.bias[:, :, rows, :keys])

    def masked_block(self, start: int, stop: int) -> Tensor:
        """Return the masked logits of the queries from `start` to `stop`, for the keys that the last query sees."""
        cached = self.keys.shape[2] - self.queries.shape[2]
        logits = self.block(slice(start, stop), cached + stop)
        if logits.shape[2] > 1:  # a single query, as in decoding, sees all these keys
            square = logits[..., cached + start :]  # no earlier key needs the mask
            square.masked_fill_(_later_keys(square), -math.inf)
        if self.hidden is not None:
            logits.masked_fill_(self.hidden[:, :, start:stop, : cached + stop], -math.inf)
        return logits


# An observer takes over a layer's attention: it gets the logits and the values, and returns what the queries read.
# It may return None in the last layer, whose output then means nothing.
Observer = Callable[[Logits, Tensor], Tensor | None]


class Positions(NamedTuple):
    """The rotation, bias and mask of one batch. Layers with the same encoding reuse them."""

    encoding: Encoding
    coords: Coords
    rotation: Rotation | None
    bias: Tensor | None  # [batch, heads, queries, keys], with all masks unless an observer reads it
    hidden: Tensor | None  # [batch, 1, queries, keys], true where the encoding's mask or that of documents hides a key
    lengths: list[int] | None  # of the batch's documents, row after row, if the encoding must run on each alone
    padding: Padding | None = None  # the fields above are then those of its packed window, and an observer attends


def allows_cache(encoding: Encoding) -> bool:
    """Whether a window's last tokens can run alone, beside a KV cache. `rotate` and `logits` need whole windows."""
    return not (overrides(encoding, "rotate") or overrides(encoding, "logits"))


def prepare(
    encoding: Encoding, coords: Coords, queries: int = 0, is_observed: bool = False, documents: Tensor | None = None
) -> Positions:
    """Compute what follows from a whole window's coordinates, for its last `queries` tokens, or 0 for all.

    With `documents` [batch, time], a token sees only the tokens of its own document.
    """
    rotation = None if overrides(encoding, "rotate") else encoding.rotation(coords)
    if rotation and queries:
        rotation = rotation.last(queries)

    visible = encoding.mask(coords) if callable(encoding.mask) else None  # [batch, time, time]
    lengths = None
    if documents is not None:
        is_same = documents[:, :, None] == documents[:, None, :]
        visible = is_same if visible is None else is_same & visible
        if not allows_cache(encoding) and not is_same.all():
            lengths = [len(list(tokens)) for row in documents.tolist() for _, tokens in groupby(row)]
    hidden = None if visible is None else ~visible[:, None, -queries:]

    bias = None if overrides(encoding, "logits") else encoding.bias(coords)
    if bias is not None:
        # Give the bias four dimensions, and a row for each query.
        bias = bias[(None,) * (4 - bias.ndim)].expand(-1, -1, bias.shape[-1], -1)
        bias = bias[:, :, -queries:] if is_observed else mask_later_keys(bias)
    if hidden is not None and not is_observed:  # the fused kernel takes the masks as a bias
        bias = torch.where(hidden | _later_keys(hidden), -math.inf, 0.0 if bias is None else bias)
    return Positions(encoding, coords, rotation, bias, hidden, lengths)


def attend(
    q: Tensor, k: Tensor, v: Tensor, x: Tensor, positions: Positions, observer: Observer | None = None
) -> Tensor | None:
    """Run one layer's attention. `x` is the layer's normalised input [batch, time, width].

    `q`, `k`, `v` and the result are [batch, heads, time, head_dim].
    """
    encoding, _, rotation, bias, hidden, _, padding = positions
    scale = q.shape[-1] ** -0.5
    if padding:
        q, k, x = map(padding.pack, (q, k, x))

    # Rotate the queries and keys. An encoding's own `rotate` may give them more channels.
    if overrides(encoding, "rotate"):
        queries, keys = (part.to(v.dtype) for part in _own_method("rotate", q, k, x, positions))
    elif rotation:
        queries, keys = rotation(q), rotation(k)
    else:
        queries, keys = q, k

    # An encoding with its own `logits` forms them here: [batch, heads, time, time].
    formed = _own_method("logits", queries, keys, x, positions)[0] if overrides(encoding, "logits") else None

    if padding:
        time = v.shape[2]
        queries, keys = (padding.unpack(part, time) for part in (queries, keys))
        bias, formed, hidden = (padding.unpack_pairs(part, time) for part in (bias, formed, hidden))

    # Mask the later keys, take the softmax, and average the values.
    if observer:
        return observer(Logits(queries * scale, keys, bias, formed, (q, k), queries is not q, hidden), v)
    if formed is not None:
        if hidden is not None:
            formed = formed.masked_fill(hidden, -math.inf)
        return plain_attention(mask_later_keys(formed).float(), v)
    return causal_attention(queries, keys, v, bias, scale)


def _own_method(name: str, q: Tensor, k: Tensor, x: Tensor, positions: Positions) -> Sequence[Tensor]:
    """Call the encoding's `rotate` or `logits`, and return its one or two results [batch, heads, time, ...].

    A mask cannot keep documents apart inside these methods, which may carry a state along the window. So with masked
    documents they run on each document alone.
    """
    method = getattr(positions.encoding, name)
    lengths = positions.lengths
    if lengths is None:
        result = method(q, k, x, positions.coords)
        return [result] if name == "logits" else result

    def split(values: Tensor) -> list[Tensor]:
        """Cut [batch, time, ...] into a batch of one for each document."""
        return [part[None] for part in values.flatten(0, 1).split(lengths)]

    batch, time, _ = x.shape
    qs = split(q.transpose(1, 2))
    ks = split(k.transpose(1, 2))
    xs = split(x)
    coords = {axis: split(values) for axis, values in positions.coords.items()}
    results = []
    start = 0  # of the document, in its row
    for number, length in enumerate(lengths):
        Collector.share = length / (batch * time)
        own_coords = {axis: parts[number] for axis, parts in coords.items()}
        result = method(qs[number].transpose(1, 2), ks[number].transpose(1, 2), xs[number], own_coords)
        results.append([functional.pad(result, (start, time - start - length))] if name == "logits" else result)
        start = (start + length) % time
    Collector.share = 1.0
    joined = [torch.cat(parts, dim=2)[0] for parts in zip(*results, strict=True)]  # each [heads, batch * time, ...]
    return [values.unflatten(1, (batch, time)).transpose(0, 1) for values in joined]


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """`plain_attention` of `scale * queries @ keys.mT + bias`, in its fastest form. A `bias` holds the causal mask."""
    time = queries.shape[2]
    is_half = is_cpu_bfloat16(values)
    is_tiny = time <= _TINY_WINDOW
    gains_from_blocks = is_half or (is_eager_cpu(queries) and (is_tiny or time > CPU_QUERY_BLOCK))
    if time > _KEY_BLOCK or not gains_from_blocks:
        return fused_attention(queries, keys, values, bias, scale)

    # In a short window the CPU's kernel would skip no masked key, so the queries go a block at a time. The reference
    # is faster than that kernel in bfloat16, and where the kernel would pad the values or lacks the bias's gradient.
    bias = values.new_full((time, time), -math.inf).triu(1) if bias is None else bias.to(values.dtype)
    is_plain = is_half or is_tiny or bias.requires_grad or keys.shape[-1] != values.shape[-1]
    size = 2 * CPU_QUERY_BLOCK if is_half else CPU_QUERY_BLOCK
    if time <= size:
        return plain_attention(((queries * scale) @ keys.mT).add_(bias), values)
    parts = []
    stop = 0
    for block, rows in zip(queries.split(size, dim=2), bias.split(size, dim=-2), strict=True):
        stop += size
        seen_keys, seen_values, seen_bias = keys[:, :, :stop], values[:, :, :stop], rows[..., :stop]
        if is_plain:
            read = plain_attention((block * scale) @ seen_keys.mT + seen_bias, seen_values)
        else:
            read = fused_attention(block, seen_keys, seen_values, seen_bias, scale)
        parts.append(read.transpose(1, 2))  # [batch, block, heads, head_dim], the layout that the next step needs
    return torch.cat(parts, dim=1).transpose(1, 2)


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """The same in torch's kernel. It needs equal widths, so the narrower of the keys and values get zero channels."""
    width = max(keys.shape[-1], values.shape[-1])
    q, k, v = (
        x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1])) for x in (queries, keys, values)
    )
    mask = None if bias is None else bias.to(q.dtype)
    read = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=bias is None, scale=scale)
    return read[..., : values.shape[-1]]
