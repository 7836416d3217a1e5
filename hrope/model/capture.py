"""Read attention and hidden states one layer at a time. The vocabulary head runs only where losses are wanted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice

import torch
from torch import Tensor

from hrope.model.decoder import Decoder, prepend_start
from hrope.model.kernels import fused_attention
from hrope.model.loss import token_losses

_CPU_QUERY_BLOCK = 128  # a block needs only the keys up to its end, which skips most of the masked half

# From tokens [batch, time] and their coords to the residual stream [batch, time, width], layer by layer.
Continuation = Callable[[Tensor, Tensor], Iterator[Tensor]]


@dataclass
class Prefix:
    """The KV cache of a forward pass, with any start token first. An edit leaves that of the earlier tokens valid."""

    keeps_keys: bool = True
    keeps_losses: bool = False
    keeps_queries: bool = False
    queries: list[Tensor] = field(default_factory=list)  # scaled, so that queries @ keys.mT are the logits
    keys: list[Tensor] = field(default_factory=list)  # per layer: [windows, heads, time, head_dim]
    values: list[Tensor] = field(default_factory=list)
    losses: Tensor | None = None  # [windows, time - 1]; None from a model that needs a pass of its own for them
    row: int = 0  # the window that `before` takes

    def of_window(self, row: int) -> "Prefix":
        return replace(self, row=row)

    def before(self, layer: int, length: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Prepend the cached keys and values of the first `length` tokens."""
        if not length:
            return keys, values
        size = keys.shape[0], -1, -1, -1
        return (
            torch.cat((self.keys[layer][self.row, :, :length].expand(size), keys), dim=2),
            torch.cat((self.values[layer][self.row, :, :length].expand(size), values), dim=2),
        )


@torch.no_grad()
def attention_by_layer(
    model: Decoder, tokens: Tensor, coords: Tensor, first_query: int = 0, prefix: Prefix | None = None
) -> Iterator[Tensor]:
    """Each layer's weights [batch, heads, queries, keys], for the queries from `first_query` on.

    tokens: [time] or [batch, time]; coords: [batch, time, axes]. From query 0, an empty `prefix` is filled; from a
    later one it supplies the earlier tokens. Every layer overwrites the same tensor. A start token has no row or
    column, so each row lacks the share of attention that goes to it.
    """
    skipped, (tokens, coords) = model.start_length, prepend_start(model.start_token, tokens, coords)
    first_query = first_query and first_query + skipped
    (batch, length, _), prefix = coords.shape, prefix or Prefix(keeps_keys=False)
    tokens, query_coords = tokens.expand(batch, -1), coords[:, first_query:]
    weights = model.head.new_zeros(batch, model.settings.heads, length - first_query, length)
    weigh = (_attend_in_blocks if weights.is_cpu else _attend_at_once)(
        weights, model.positions.bias(query_coords, coords)
    )
    with_losses, layers = prefix.keeps_losses and not first_query, count()

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor | None:
        layer = next(layers)
        if first_query:
            keys, values = prefix.before(layer, first_query, keys, values)
        elif prefix.keeps_keys:
            prefix.keys.append(keys)
            prefix.values.append(values.contiguous())  # a view would keep the queries and keys twice
        if prefix.keeps_queries:
            prefix.queries.append(queries)
        return weigh(queries, keys, values if with_losses or layer < model.settings.layers - 1 else None)

    for state in islice(model.residual_stream(tokens[:, first_query:], query_coords, attend), 1, None):
        last = state
        yield weights[:, :, 0 if first_query else skipped :, skipped:]
    if with_losses:
        prefix.losses = next_token_losses(model.final_norm(last[:, skipped:-1]), model.head, tokens[:, skipped:])


def next_token_losses(hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
    """The losses [..., time - 1] of all tokens but the first, from the final states of all but the last."""
    targets = tokens[..., 1:]
    return token_losses(hidden.flatten(0, -2), head, targets.flatten()).view(targets.shape)


# From scaled queries, keys and perhaps values to what the queries read. The attention weights are written to `out`.
Weigh = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]


def _attend_at_once(out: Tensor, bias: Tensor | None) -> Weigh:
    """Form all the weights at once. That takes the fewest operations, which suits a GPU."""
    rows, length = out.shape[2:]
    mask = out.new_full((rows, length), -math.inf).triu(length - rows + 1)
    mask = mask if bias is None else mask + bias

    def attend(queries: Tensor, keys: Tensor, values: Tensor | None) -> Tensor | None:
        torch.softmax((queries @ keys.mT).add_(mask), dim=-1, out=out)
        return None if values is None else out @ values

    return attend


def _attend_in_blocks(out: Tensor, bias: Tensor | None) -> Weigh:
    """Form the weights for a block of queries at a time. That takes the least arithmetic, which suits a CPU."""
    rows, earlier = out.shape[2], out.shape[3] - out.shape[2]
    future = out.new_full((_CPU_QUERY_BLOCK, _CPU_QUERY_BLOCK), -math.inf).triu(1)

    def attend(queries: Tensor, keys: Tensor, values: Tensor | None) -> Tensor | None:
        keys, values, attended = keys.contiguous(), None if values is None else values.contiguous(), []
        for start in range(0, rows, _CPU_QUERY_BLOCK):
            stop = min(start + _CPU_QUERY_BLOCK, rows)
            visible = earlier + stop
            logits = queries[:, :, start:stop] @ keys[:, :, :visible].mT
            if bias is not None:
                logits += bias[:, :, start:stop, :visible]
            logits[..., earlier + start :] += future[: stop - start, : stop - start]
            weights = torch.softmax(logits, dim=-1, out=logits)
            out[:, :, start:stop, :visible] = weights
            if values is not None:
                attended.append(weights @ values[:, :, :visible])
        return torch.cat(attended, dim=2) if attended else None

    return attend


def after_prefix(model: Decoder, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
    """Run a rotary model on the prefix once, for any number of continuations."""
    prefix, length, device = Prefix(), model.start_length + len(prefix_tokens), model.head.device
    if length:
        for _ in attention_by_layer(model, prefix_tokens.to(device), prefix_coords[None].to(device), 0, prefix):
            pass

    @torch.no_grad()
    def continuation(tokens: Tensor, coords: Tensor) -> Iterator[Tensor]:
        time, layers = tokens.shape[1], count()
        visible = torch.ones(time, length + time, dtype=torch.bool, device=device).tril(length)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = prefix.before(next(layers), length, keys, values)
            return fused_attention(queries, keys, values, visible)

        yield from model.residual_stream(tokens.to(device), coords.to(device), attend)

    return continuation
