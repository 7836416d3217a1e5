"""Forward passes that form the attention weights: for the analyses, the explorer, and generation with a KV cache.

Each runs `Transformer.residual_stream` with the observer in `_forward`, one layer at a time. The vocabulary head runs
only where losses or the next token are wanted.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

import torch
from torch import Tensor

from hrope.encodings.interface import UNROTATED
from hrope.model.attention import CPU_QUERY_BLOCK, Logits, plain_attention
from hrope.model.loss import next_token_losses
from hrope.model.transformer import Transformer

# From tokens [batch, time] and their coords to the residual stream [batch, time, width], layer by layer.
Continuation = Callable[[Tensor, Tensor], Iterator[Tensor]]


@dataclass
class KVCache:
    """What a forward pass leaves behind, with any start token first. An edit changes nothing for earlier tokens."""

    keeps_keys: bool = True  # and values
    keeps_losses: bool = False
    keeps_logits: bool = False
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys, values [windows, heads, time, dim]
    logits: list[Logits] = field(default_factory=list)
    losses: Tensor | None = None  # [windows, time - 1]
    row: int = 0  # the window whose keys and values `update` prepends

    def of_window(self, row: int) -> "KVCache":
        """Return a cache that supplies one window's keys and values, and that no pass changes."""
        return KVCache(keeps_keys=False, layers=self.layers, row=row)

    def update(self, layer: int, cached: int, logits: Logits, values: Tensor) -> tuple[Logits, Tensor]:
        """Prepend the keys and values of the first `cached` tokens to a layer's new ones, and keep what is wanted."""
        keys = logits.keys
        if cached:
            keys, values = (
                torch.cat((earlier[self.row, :, :cached].expand(len(new), -1, -1, -1), new), dim=2)
                for earlier, new in zip(self.layers[layer], (keys, values), strict=True)
            )
        logits = logits._replace(keys=keys.contiguous())
        values = values.contiguous()
        if self.keeps_keys:
            self.layers[layer] = logits.keys, values
        if self.keeps_logits:
            self.logits.append(logits)
        return logits, values


@torch.no_grad()
def _forward(
    model: Transformer,
    tokens: Tensor,
    coords: Tensor,
    cache: KVCache,
    cached: int = 0,
    log_weights: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yield the residual stream of the tokens after the first `cached`, whose keys and values are in `cache`.

    Each layer writes its log attention into `log_weights`, if that is given. The last layer then computes its output
    only if `cache` keeps losses.
    """
    layers = count()
    cache.keeps_keys &= model.allows_cache
    queries = tokens.shape[1] - cached
    size = CPU_QUERY_BLOCK if tokens.is_cpu else queries  # a GPU is best served by the fewest operations

    def observe(logits: Logits, values: Tensor) -> Tensor | None:
        layer = next(layers)
        needs_output = log_weights is None or cache.keeps_losses or layer < model.settings.layers - 1
        logits, values = cache.update(layer, cached, logits, values)
        attended = []
        for start in range(0, queries, size):
            block = logits.masked_block(start, start + size)  # [batch, heads, size, visible]
            visible = block.shape[-1]
            if log_weights is not None:
                log_weights[:, :, start : start + size, :visible] = block.log_softmax(dim=-1)
            if needs_output:
                attended.append(plain_attention(block, values[:, :, :visible]))
        return torch.cat(attended, dim=2) if needs_output else None

    yield from model.residual_stream(tokens[:, cached:], coords, observe)


@torch.no_grad()
def log_attention_by_layer(
    model: Transformer, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
) -> Iterator[Tensor]:
    """Yield each layer's log attention [batch, heads, queries, keys], for the queries from `first_query` on.

    The log comes from the logits, so it is exact where the weights would underflow. A masked pair has minus infinity.

    `tokens` is [time] or [batch, time], and `coords` is [batch, time, axes]. A pass from query 0 fills an empty
    `cache`; a pass from a later query takes the earlier tokens from it. Every layer overwrites the same tensor. A start
    token has no row or column, so each row lacks the share of attention that goes to the start token.
    """
    tokens, coords = model.prepend_start(tokens, coords)
    batch, time, _ = coords.shape
    tokens = tokens.expand(batch, -1)
    skipped = model.start_length
    cache = cache or KVCache(keeps_keys=False)
    if first_query:
        cache = cache.of_window(cache.row)
    cached = skipped + first_query if first_query and cache.layers else 0
    log_weights = model.head.new_full((batch, model.settings.heads, time - cached, time), -math.inf)
    for state in islice(_forward(model, tokens, coords, cache, cached, log_weights), 1, None):
        last = state
        yield log_weights[:, :, skipped + first_query - cached :, skipped:]
    if cache.keeps_losses:
        cache.losses = next_token_losses(model.final_norm(last[:, skipped:-1]), model.head, tokens[:, skipped:])


def after_prefix(model: Transformer, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
    """Run a model on a prefix once, for any number of continuations."""
    device = model.head.device
    prefix = model.prepend_start(prefix_tokens[None].to(device), prefix_coords[None].to(device))
    cached = prefix[0].shape[1] if model.allows_cache else 0
    cache = KVCache()
    if cached:
        list(_forward(model, *prefix, cache))

    def continuation(tokens: Tensor, coords: Tensor) -> Iterator[Tensor]:
        all_tokens, all_coords = (
            torch.cat((earlier.expand(len(tokens), *earlier.shape[1:]), later.to(device)), dim=1)
            for earlier, later in zip(prefix, (tokens, coords), strict=True)
        )
        for state in _forward(model, all_tokens, all_coords, cache.of_window(0), cached):
            yield state[:, -tokens.shape[1] :]

    return continuation


class NextToken:
    """Predicts the next token of a text that grows, with a KV cache where the encoding allows one.

    A call does not run the first tokens again if they and their coordinates are those of the call before.
    """

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self._cache = KVCache()
        self._fed = model.head.new_empty(0, 1)  # [time, 1 + axes]: the tokens and coordinates that the cache holds

    @torch.no_grad()
    def logits(self, tokens: Tensor, coords: Tensor, use_cache: bool = True) -> Tensor:
        """Return the logits [vocab] after tokens [time] with the coords [time, axes]."""
        model = self.model
        hidden = self._cached_hidden if use_cache and model.allows_cache else model.hidden
        return model.head[: model.vocab_size] @ hidden(tokens[None], coords[None])[0, -1]

    def _cached_hidden(self, tokens: Tensor, coords: Tensor) -> Tensor:
        tokens, coords = self.model.prepend_start(tokens, coords)
        fed = torch.cat((tokens.T, coords[0]), dim=1)
        length = min(len(self._fed), len(fed) - 1)  # the last token always runs
        is_same = (self._fed[:length] == fed[:length]).all(dim=1)
        *_, last = _forward(self.model, tokens, coords, self._cache, int(is_same.cumprod(0).sum()))
        self._fed = fed
        return self.model.final_norm(last)


class ScoreFactors:
    """Each layer's attention logits for one text, as queries and keys. They split into parts that add up to them.

    A rotary logit is a sum over pairs of channels, so it has a part for each axis. Any other logit has the part
    "content", which the model would give without an encoding, and the rest is the part "position".
    """

    def __init__(self, layers: list[Logits], model: Transformer) -> None:
        """`layers` are the logits that a pass over one text has kept in its cache."""
        self.layers = layers
        self.owners = list(map(model.channel_axes, range(len(layers))))  # None where logits do not split by axis
        self.start_length = model.start_length

    def log_attention(self, layer: int, queries: range) -> Tensor:
        """Return one layer's log attention [heads, queries, keys], without the share of any start token."""
        skipped = self.start_length
        logits = self.layers[layer].masked_block(skipped + queries.start, skipped + queries.stop)
        return logits.log_softmax(dim=-1)[0, :, :, skipped:]

    def parts(self, query: int | None = None) -> dict[str, Tensor]:
        """Return each part of the logits [layers, heads, queries, keys], for one query or for all.

        A layer without some part has zeros there.
        """
        skipped = self.start_length
        rows = slice(skipped, None) if query is None else slice(skipped + query, skipped + query + 1)
        parts = {}
        for layer, logits in enumerate(self.layers):
            for name, term in _split(logits, self.owners[layer], rows):
                part = term[0, :, :, skipped:]
                if name not in parts:
                    parts[name] = part.new_zeros(len(self.layers), *part.shape)
                parts[name][layer] += part
        return parts


def _split(logits: Logits, owners: list[str] | None, rows: slice) -> Iterator[tuple[str, Tensor]]:
    """Yield named terms [1, heads, queries, keys] that add up to one layer's logits for the queries in `rows`."""
    if not owners:
        assert logits.unrotated
        queries, keys = logits.unrotated
        content = queries[:, :, rows] @ keys.mT / math.sqrt(keys.shape[-1])
        yield "content", content
        yield "position", logits.block(rows) - content
        return
    if not logits.is_rotated:
        owners = [UNROTATED] * len(owners)
    queries = logits.queries[:, :, rows]
    axes = dict.fromkeys(owners)
    apart = [queries * queries.new_tensor([owner == axis for owner in owners]) for axis in axes]
    products = torch.cat(apart, dim=2) @ logits.keys.mT  # one product, since reading the keys is most of the work
    yield from zip(axes, products.chunk(len(axes), dim=2), strict=True)
    if logits.bias is not None:  # logits split by axis only where the token's position alone decides the bias
        yield "token", logits.bias[:, :, rows].expand(-1, queries.shape[1], -1, -1).to(queries)
