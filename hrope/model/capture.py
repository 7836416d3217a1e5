"""Read attention and hidden states one layer at a time. The vocabulary head runs only where losses are wanted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice

import torch
from torch import Tensor

from hrope.model.attention import Logits
from hrope.model.decoder import Decoder, prepend_start
from hrope.model.loss import token_losses

# On a CPU, a block of queries needs only the keys up to its end, which skips most of the masked half. A GPU is
# better served by the fewest operations, and takes all queries at once.
_CPU_QUERY_BLOCK = 128

# From tokens [batch, time] and their coords to the residual stream [batch, time, width], layer by layer.
Continuation = Callable[[Tensor, Tensor], Iterator[Tensor]]


@dataclass
class KVCache:
    """The KV cache of a forward pass, with any start token first. An edit leaves that of the earlier tokens valid."""

    keeps_keys: bool = True
    keeps_losses: bool = False
    keeps_logits: bool = False
    keys: list[Tensor] = field(default_factory=list)  # per layer: [windows, heads, time, head_dim]
    values: list[Tensor] = field(default_factory=list)
    logits: list[Logits] = field(default_factory=list)
    losses: Tensor | None = None  # [windows, time - 1]; None from a model that needs a pass of its own for them
    row: int = 0  # the window that `before` takes

    def of_window(self, row: int) -> "KVCache":
        return replace(self, row=row)

    def before(self, layer: int, length: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Prepend the cached keys and values of the first `length` tokens."""
        size = keys.shape[0], -1, -1, -1
        return (
            torch.cat((self.keys[layer][self.row, :, :length].expand(size), keys), dim=2),
            torch.cat((self.values[layer][self.row, :, :length].expand(size), values), dim=2),
        )


@torch.no_grad()
def log_attention_by_layer(
    model: Decoder, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
) -> Iterator[Tensor]:
    """Each layer's log attention [batch, heads, queries, keys], for the queries from `first_query` on.

    It comes from the logits, so it is exact where the weights would underflow. A masked pair has minus infinity.

    tokens: [time] or [batch, time]; coords: [batch, time, axes]. From query 0, an empty `cache` is filled; from a
    later one it supplies the earlier tokens. Every layer overwrites the same tensor. A start token has no row or
    column, so each row lacks the share of attention that goes to it.
    """
    skipped, (tokens, coords) = model.start_length, prepend_start(model.start_token, tokens, coords)
    tokens, cache = tokens.expand(len(coords), -1), cache or KVCache(keeps_keys=False)
    with_losses, queries = cache.keeps_losses and not first_query, coords.shape[1] - skipped - first_query
    layers = _forward(model, tokens, coords, first_query and first_query + skipped, cache, with_losses)
    for state, log_weights in islice(layers, 1, None):
        last = state
        yield log_weights[:, :, log_weights.shape[2] - queries :, skipped:]
    if with_losses:
        cache.losses = next_token_losses(model.final_norm(last[:, skipped:-1]), model.head, tokens[:, skipped:])


def after_prefix(model: Decoder, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
    """Run a model on a prefix once, for any number of continuations."""
    cache, device = KVCache(), model.head.device
    earlier = prepend_start(model.start_token, prefix_tokens[None].to(device), prefix_coords[None].to(device))
    if length := earlier[0].shape[1]:
        for _ in _forward(model, *earlier, 0, cache, False):
            pass

    def continuation(tokens: Tensor, coords: Tensor) -> Iterator[Tensor]:
        whole = [
            torch.cat((first.expand(len(tokens), *first.shape[1:]), later.to(device)), dim=1)
            for first, later in zip(earlier, (tokens, coords), strict=True)
        ]
        layers = _forward(model, whole[0], whole[1], length, cache if length else KVCache(keeps_keys=False), True)
        return (state[:, -tokens.shape[1] :] for state, _ in layers)

    return continuation


@torch.no_grad()
def _forward(
    model: Decoder, tokens: Tensor, coords: Tensor, cached: int, cache: KVCache, needs_output: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the embeddings and then each block's output, each with the log attention of the latest block.

    `cache` has the first `cached` tokens, which are not run again if the encoding allows. With none, it is filled.
    """
    first, (batch, length, _) = cached if model.allows_cache else 0, coords.shape
    log_weights = model.head.new_full((batch, model.settings.heads, length - first, length), -math.inf)
    layers = count()
    size = _CPU_QUERY_BLOCK if log_weights.is_cpu else length - first
    later = log_weights.new_ones(size, size).triu(1).bool()

    def observe(logits: Logits, values: Tensor) -> Tensor | None:
        layer, keys = next(layers), logits.keys
        if first:
            keys, values = cache.before(layer, first, keys, values)
        logits, values = logits._replace(keys=keys.contiguous()), values.contiguous()
        if not cached and cache.keeps_keys and model.allows_cache:
            cache.keys.append(logits.keys)
            cache.values.append(values)
        if not cached and cache.keeps_logits:
            cache.logits.append(logits)
        attended = []
        for start in range(0, length - first, size):
            rows, visible = slice(start, start + size), min(first + start + size, length)
            block = logits.block(rows, visible)
            block[..., first + start :].masked_fill_(later[: block.shape[2], : block.shape[2]], -math.inf)
            log_weights[:, :, rows, :visible] = block.log_softmax(dim=-1)
            if needs_output or layer < model.settings.layers - 1:
                attended.append(block.softmax(dim=-1) @ values[:, :, :visible])
        return torch.cat(attended, dim=2) if attended else None

    for state in model.residual_stream(tokens[:, first:], coords, observe):
        yield state, log_weights


def next_token_losses(hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
    """The losses [..., time - 1] of all tokens but the first, from the final states of all but the last."""
    targets = tokens[..., 1:]
    return token_losses(hidden.flatten(0, -2), head, targets.flatten()).view(targets.shape)
