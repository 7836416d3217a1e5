"""A pre-norm decoder with tied embeddings. It knows position only through its encoding.

The forward pass reads from the top: `Block` is one layer, `Transformer.residual_stream` embeds the tokens and runs the
layers, `hidden` applies the final norm, and `forward` or `loss` applies the head. A layer's attention is in
attention.py.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from data_modules.settings import DOCUMENT, TOKEN_COLUMN
from hrope.config import ModelSettings
from hrope.core.seeds import derive_seed
from hrope.encodings.build import build_encodings
from hrope.encodings.interface import INIT_STD, Coords, Encoding, overrides
from hrope.encodings.rotary import interpolation_scale
from hrope.model.attention import Observer, Positions, allows_cache, attend, for_each_head, prepare
from hrope.model.kernels import Linear, SquaredRelu
from hrope.model.loss import chunked_cross_entropy
from hrope.model.padding import Padding

_RMS_EPSILON = 1e-6  # as in transformers' Llama and Qwen


def _norm(settings: ModelSettings) -> nn.Module:
    if settings.block == "llama":
        return nn.RMSNorm(settings.width, _RMS_EPSILON)
    return nn.LayerNorm(settings.width, bias=False)


class _SwiGlu(nn.Module):
    def forward(self, inner: Tensor) -> Tensor:
        gate, up = inner.chunk(2, dim=-1)
        return functional.silu(gate) * up


_ACTIVATIONS = {"gelu": nn.GELU, "relu2": SquaredRelu, "swiglu": _SwiGlu}


class Block(nn.Module):
    """One layer: attention and then an MLP, each of which adds its output to the residual stream."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.head_dim = settings.head_dim
        self.head_counts = [settings.heads, settings.key_heads, settings.key_heads]  # of queries, keys and values
        self.activation = _ACTIVATIONS[settings.activation]()
        self.attention_norm = _norm(settings)
        self.qkv = Linear(width, sum(self.head_counts) * self.head_dim)
        self.q_norm = nn.RMSNorm(self.head_dim, _RMS_EPSILON) if settings.qk_norm else None
        self.k_norm = nn.RMSNorm(self.head_dim, _RMS_EPSILON) if settings.qk_norm else None
        self.attention_out = Linear(width, width)
        self.mlp_norm = _norm(settings)
        self.mlp_in = Linear(width, (2 if settings.activation == "swiglu" else 1) * settings.mlp_width)
        self.mlp_out = Linear(settings.mlp_width, width)
        # The attention weights get no dropout: that would rule out the fused kernel, and they are what we measure.
        self.dropout = nn.Dropout(settings.dropout)

    def forward(
        self, x: Tensor, positions: Positions, observer: Observer | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        normed = self.attention_norm(x)  # [batch, time, width]
        q, k, v = self.project(normed)  # each [batch, heads, time, head_dim]
        attended = attend(q, k, v, normed, positions, observer)  # [batch, heads, time, head_dim]
        if attended is None:  # the observer has what it needs, and nobody reads this layer's output
            return x
        if wanted is not None:  # the last layer goes on with these tokens alone, as a batch of one
            x = x[wanted][None]
            attended = attended.transpose(1, 2)[wanted][None].transpose(1, 2)
        return self.update(x, attended)

    def project(self, normed: Tensor) -> list[Tensor]:
        """Return the queries, keys and values of the normalised input."""
        qkv = self.qkv(normed).unflatten(-1, (-1, self.head_dim))  # [batch, time, all heads, head_dim]
        q, k, v = qkv.split(self.head_counts, dim=2)
        if self.q_norm and self.k_norm:  # in the precision of the residual stream
            q = self.q_norm(q.to(normed.dtype)).to(v.dtype)
            k = self.k_norm(k.to(normed.dtype)).to(v.dtype)
        return [for_each_head(part.transpose(1, 2), q.shape[2]) for part in (q, k, v)]

    def update(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add what the heads have read to the residual stream, and then the MLP's output."""
        attended = attended.transpose(1, 2).flatten(2)  # the heads side by side: [batch, time, width]
        x = x + self.dropout(self.attention_out(attended))
        inner = self.activation(self.mlp_in(self.mlp_norm(x)))  # [batch, time, mlp_width]
        return x + self.dropout(self.mlp_out(inner))


class Transformer(nn.Module):
    """A causal language model. Its methods take tokens [batch, time] and their coords [batch, time, axes].

    This class is the model that is trained from scratch. Its subclass `Graft` has a pretrained model's layers.
    """

    start_token: int | None = None  # a graft may read one before each window; no hidden state or logit includes it
    activation_checkpointing = False
    _compiled_block: Callable[..., Tensor] | None = None

    def __init__(
        self, settings: ModelSettings, vocab_size: int, auto_bases: Mapping[str, float] | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.settings = settings
        self.vocab_size = vocab_size
        self.auto_bases = dict(auto_bases or {})
        encodings = build_encodings(settings, self.auto_bases, seed)
        self._build(encodings[0] if encodings[0].shared else nn.ModuleList(encodings), seed)

    def _build(self, positions: Encoding | nn.ModuleList, seed: int) -> None:
        """Make the layers. `positions` is the one encoding of all layers, or a list with one for each."""
        settings = self.settings
        self.embedding = nn.Embedding(self.vocab_size, settings.width)
        self.positions = positions
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.final_norm = _norm(settings)

        # Each matrix is drawn from a generator of its own, so that variants agree on every matrix that they share.
        for name, weight in self.named_parameters():
            if name.startswith("positions.") or weight.ndim != 2:  # an encoding or a norm initialises itself
                continue
            is_output = name.endswith("_out.weight")
            if is_output and settings.zero_init:
                nn.init.zeros_(weight)
            else:
                std = INIT_STD / math.sqrt(2 * settings.layers) if is_output else INIT_STD
                generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
                nn.init.normal_(weight, std=std, generator=generator)

    def residual_stream(
        self,
        tokens: Tensor,
        coords: Tensor,
        observer: Observer | None = None,
        wanted: Tensor | None = None,
        padding: Padding | None = None,
    ) -> Iterator[Tensor]:
        """Yield the embeddings, then each block's output: [batch, time, width]. The caller prepends any start token.

        `tokens` may be only the last ones of `coords`, if the observer has the keys and values of the others. With
        `wanted` [batch, time], the last block gives only the tokens that it marks: [1, marked, width]. With
        `padding`, the encoding sees the real tokens alone, and the observer must hide the padding's keys.
        """
        time = tokens.shape[1]
        if padding:
            coords = padding.pack(coords)

        # Embed the tokens. An additive encoding adds a vector for each position.
        x = self.embedding(tokens)
        added = self.encoding().embed(self._named_coords(coords))
        if added is not None:
            if padding:
                added = padding.unpack(added.expand(len(x), -1, -1))
            x = x + added[..., -time:, :].to(x.dtype)
        x = self.dropout(x)
        yield x

        # Run the blocks. A shared encoding computes its rotation, bias and mask once, for all of them.
        documents = coords[..., list(self.settings.axes).index(DOCUMENT)] if self.settings.mask_documents else None
        for layer, block in enumerate(self.blocks):
            if layer == 0 or not self.encoding().shared:
                named = self._named_coords(coords, layer)
                queries = 0 if padding else time
                positions = prepare(self.encoding(layer), named, queries, observer is not None, documents)
                if padding:
                    positions = positions._replace(padding=padding)
            x = self._run(block, x, positions, observer, wanted if block is self.blocks[-1] else None)
            yield x

    def hidden(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Return the last block's output after the final norm: [batch, time, width]."""
        for state in self.residual_stream(*self.prepend_start(tokens, coords)):
            last = state
        return self.final_norm(last[:, self.start_length :])

    def prepend_start(self, tokens: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        """Put the start token, if there is one, before tokens [..., time] and their coords [..., time, axes].

        The start token shares the first token's paragraph and sentence, and lies one position before that token.
        """
        if self.start_token is None:
            return tokens, coords
        first = coords[..., :1, :].sum(dim=-2, keepdim=True)  # the sum gives zeros for an empty text
        first[..., TOKEN_COLUMN] -= 1
        return functional.pad(tokens, (1, 0), value=self.start_token), torch.cat((first, coords), dim=-2)

    @property
    def head(self) -> Tensor:
        """The matrix [vocab, width] that maps the final hidden states to the logits."""
        return self.embedding.weight

    def forward(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Return the logits [batch, time, vocab]. Training never forms them; it calls `loss`."""
        return functional.linear(self.hidden(tokens, coords), self.head)

    def loss(self, tokens: Tensor, coords: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy in nats, summed over the targets [batch, time] that are not negative."""
        is_compiled = self.training and self._compiled_block is not None
        wanted = targets >= 0
        # On a task most tokens have no target, and need neither the last MLP nor the head. A GPU wants fixed shapes.
        if targets.is_cpu and not is_compiled and not self.settings.graft and 0 < wanted.sum() < wanted.numel() / 2:
            *_, last = self.residual_stream(tokens, coords, None, wanted)
            return chunked_cross_entropy(self.final_norm(last[0]), self.head, targets[wanted])
        hidden = self.hidden(tokens, coords).flatten(0, 1)  # [batch * time, width]
        return chunked_cross_entropy(hidden, self.head, targets.flatten(), is_compiled)

    # How a training step runs a block.

    def compile_training(self, enabled: bool = True) -> None:
        """Compile what a training step runs. All blocks share one compiled graph, and the weights keep their names."""
        is_whole = self.allows_cache  # else the block runs an encoding's own code, which may break the graph
        # That code may also run on each document alone, and each new length would be compiled anew.
        is_eager = self.settings.mask_documents and not is_whole
        compile_block = partial(torch.compile, fullgraph=is_whole, dynamic=False, disable=is_eager)
        self._compiled_block = compile_block(_call) if enabled else None

    def _run(self, block: nn.Module, *inputs: object) -> Tensor:
        if not self.training:
            return block(*inputs)
        run = self._compiled_block or _call
        if self.activation_checkpointing:
            return checkpoint(run, block, *inputs, use_reentrant=False)
        return run(block, *inputs)

    # The position encoding, and what the analyses ask about it.

    def encoding(self, layer: int = 0) -> Encoding:
        return cast(Encoding, self.positions if isinstance(self.positions, Encoding) else self.positions[layer])

    def _named_coords(self, coords: Tensor, layer: int = 0) -> Coords:
        """Pick the columns that a layer's encoding declares. Whole numbers become integers, which can index a table."""
        axes = list(self.settings.axes)
        columns = {axis: coords[..., axes.index(axis)] for axis in self.encoding(layer).axes}
        if coords.is_floating_point():
            columns = {axis: column if column.frac().any() else column.long() for axis, column in columns.items()}
        if (before := self.settings.extended_from) and self.settings.extension == "interpolated":
            for axis in before.spans.keys() & columns:
                columns[axis] = columns[axis] * interpolation_scale(before.context, self.settings.context)
        return columns

    @property
    def allows_cache(self) -> bool:
        """Whether a window's last tokens can run alone, beside a KV cache of the others."""
        return allows_cache(self.encoding())

    @property
    def start_length(self) -> int:
        """How many tokens the model reads before a window: 1 if it has a start token, or else 0."""
        return int(self.start_token is not None)

    def frequencies(self) -> dict[str, Tensor]:
        """Return the rotary frequencies of each axis that has some. Layers that differ each add their own."""
        ladders: dict[str, dict[tuple[float, ...], Tensor]] = {}
        for layer in range(self.settings.layers):
            for axis, ladder in self.encoding(layer).frequencies().items():
                ladders.setdefault(axis, {})[tuple(ladder.tolist())] = ladder
        return {axis: torch.cat(list(distinct.values())) for axis, distinct in ladders.items()}

    def channel_axes(self, layer: int) -> list[str] | None:
        """Name the axis that rotates each channel of a query, or "unrotated". None means that no such split exists."""
        encoding = self.encoding(layer)
        has_other_bias = overrides(encoding, "bias") and tuple(encoding.axes) != ("token",)
        return encoding.channel_axes() if self.allows_cache and not has_other_bias else None


def _call(block: nn.Module, *inputs: object) -> Tensor:
    """The block is an argument, so that one compiled graph serves every block."""
    return block(*inputs)
