"""Read attention and hidden states one layer at a time, without the vocabulary head."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hrope.model.transformer import Transformer

_QUERY_BLOCK = 128  # a block needs only the keys up to its end, which skips most of the masked half

# From tokens [batch, time] and their coords to the residual stream [batch, time, width], layer by layer.
Continuation = Callable[[Tensor, Tensor], Iterator[Tensor]]


@dataclass
class Prefix:
    """The keys and values of one window. An edit at token `n` leaves those of the tokens before it valid."""

    keys: list[Tensor] = field(default_factory=list)  # per layer: [1, heads, time, head_dim]
    values: list[Tensor] = field(default_factory=list)

    def before(self, layer: int, length: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The first `length` of ours in front of a batch of later ones."""
        if not length:
            return keys, values
        size = len(keys), -1, -1, -1
        return (
            torch.cat((self.keys[layer][:, :, :length].expand(size), keys), dim=2),
            torch.cat((self.values[layer][:, :, :length].expand(size), values), dim=2),
        )


@torch.no_grad()
def attention_by_layer(
    model: Transformer, tokens: Tensor, coords: Tensor, first_query: int = 0, prefix: Prefix | None = None
) -> Iterator[Tensor]:
    """Each layer's weights [batch, heads, queries, keys], for the queries from `first_query` on.

    tokens: [time]; coords: [batch, time, axes]. From query 0, an empty `prefix` is filled; from a
    later one it supplies the earlier tokens. Every layer overwrites the same tensor.
    """
    batch, length = len(coords), len(tokens)
    query_coords = coords[:, first_query:]
    rotate, bias = model.positions.rotation(query_coords), model.positions.bias(query_coords, coords)
    x = model.embed(tokens[first_query:].expand(batch, -1), query_coords)
    weights = x.new_zeros(batch, model.settings.heads, length - first_query, length)
    for layer, block in enumerate(model.blocks):
        queries, keys, values = block.project(x, rotate)  # type: ignore[operator]
        if prefix is not None and first_query:
            keys, values = prefix.before(layer, first_query, keys, values)
        elif prefix is not None:
            prefix.keys.append(keys)
            prefix.values.append(values)
        is_last = layer == len(model.blocks) - 1
        attended = _attend(queries, keys, None if is_last else values, bias, weights)
        yield weights
        if attended:
            x = block.update(x, torch.cat(attended, dim=2))  # type: ignore[operator]


def _attend(queries: Tensor, keys: Tensor, values: Tensor | None, bias: Tensor | None, out: Tensor) -> list[Tensor]:
    """Write the causal attention weights to `out`, and return what each block of queries reads."""
    count, earlier = queries.shape[2], keys.shape[2] - queries.shape[2]
    queries, keys = queries / math.sqrt(queries.shape[-1]), keys.contiguous()
    values = values if values is None else values.contiguous()
    future = out.new_full((_QUERY_BLOCK, _QUERY_BLOCK), -math.inf).triu(1)
    attended = []
    for start in range(0, count, _QUERY_BLOCK):
        stop = min(start + _QUERY_BLOCK, count)
        visible = earlier + stop
        scores = queries[:, :, start:stop] @ keys[:, :, :visible].mT
        if bias is not None:
            scores += bias[:, :, start:stop, :visible]
        scores[..., earlier + start :] += future[: stop - start, : stop - start]
        weights = torch.softmax(scores, dim=-1, out=scores)
        out[:, :, start:stop, :visible] = weights
        if values is not None:
            attended.append(weights @ values[:, :, :visible])
    return attended


def after_prefix(model: Transformer, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
    """Run a rotary model on the prefix once, for any number of continuations."""
    prefix, length, device = Prefix(), len(prefix_tokens), model.embedding.weight.device
    if length:
        for _ in attention_by_layer(model, prefix_tokens.to(device), prefix_coords[None].to(device), 0, prefix):
            pass

    @torch.no_grad()
    def continuation(tokens: Tensor, coords: Tensor) -> Iterator[Tensor]:
        tokens, coords, time = tokens.to(device), coords.to(device), tokens.shape[1]
        rotate, x = model.positions.rotation(coords), model.embed(tokens, coords)
        visible = torch.ones(time, length + time, dtype=torch.bool, device=device).tril(length)
        yield x
        for layer, block in enumerate(model.blocks):
            queries, keys, values = block.project(x, rotate)  # type: ignore[operator]
            attended = scaled_dot_product_attention(queries, *prefix.before(layer, length, keys, values), visible)
            x = block.update(x, attended)  # type: ignore[operator]
            yield x

    return continuation
