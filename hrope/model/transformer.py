"""A pre-norm decoder with tied embeddings. It knows position only through its scheme."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from hrope.config import ModelSettings
from hrope.core.seeds import derive_seed
from hrope.model.decoder import Attend, Decoder
from hrope.model.kernels import Linear, causal_attention, squared_relu
from hrope.positions.rotary import Rotation
from hrope.positions.schemes import INIT_STD, build_scheme


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.is_gelu = settings.activation == "gelu"
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = Linear(width, 3 * width)
        self.attention_out = Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = Linear(width, 4 * width)
        self.mlp_out = Linear(4 * width, width)
        # Not on the attention weights: that would rule out the fused kernel, and they are what we measure.
        self.dropout = nn.Dropout(settings.dropout)

    def project(self, x: Tensor, rotate: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """x: [batch, time, width] -> queries, keys, values: [batch, heads, time, head_dim]"""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in qkv.unbind(2))
        return (queries, keys, values) if rotate is None else (rotate(queries), rotate(keys), values)

    def update(self, x: Tensor, attended: Tensor) -> Tensor:
        """The residual stream after this block, given what its heads read."""
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        inner = self.mlp_in(self.mlp_norm(x))
        inner = functional.gelu(inner) if self.is_gelu else squared_relu(inner, self.training)
        return x + self.dropout(self.mlp_out(inner))

    def forward(self, x: Tensor, rotate: Rotation | None, mask: Tensor | None, attend: Attend | None = None) -> Tensor:
        queries, keys, values = self.project(x, rotate)
        if attend is not None:
            attended = attend(queries * queries.shape[-1] ** -0.5, keys, values)
            return x if attended is None else self.update(x, attended)
        if mask is None:
            return self.update(x, causal_attention(queries, keys, values))
        return self.update(x, functional.scaled_dot_product_attention(queries, keys, values, mask.to(queries.dtype)))


class Transformer(Decoder):
    """The language model that is trained from scratch."""

    def __init__(
        self,
        settings: ModelSettings,
        vocab_size: int,
        auto_bases: Mapping[str, float] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(settings, vocab_size, auto_bases)
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.positions = build_scheme(settings, self.auto_bases)
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.final_norm = nn.LayerNorm(settings.width, bias=False)
        self._initialise(seed)

    def _initialise(self, seed: int) -> None:
        """Each matrix has a generator of its own, so variants agree on every matrix that they share."""
        for name, weight in self.named_parameters():
            if name.endswith("_out.weight") and self.settings.zero_init:
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                shrink = math.sqrt(2 * len(self.blocks)) if name.endswith("_out.weight") else 1
                generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
                nn.init.normal_(weight, std=INIT_STD / shrink, generator=generator)

    def embed(self, tokens: Tensor, coords: Tensor) -> Tensor:
        x, position = self.embedding(tokens), self.positions.embedding(coords)
        return self.dropout(x if position is None else x + position.to(x.dtype))

    @property
    def head(self) -> Tensor:
        return self.embedding.weight

    def residual_stream(self, tokens: Tensor, coords: Tensor, attend: Attend | None = None) -> Iterator[Tensor]:
        rotate, mask = self.positions.rotation(coords), None if attend else self.positions.bias(coords, coords)
        if mask is not None:
            mask = mask + torch.full(mask.shape[-2:], -math.inf, device=mask.device).triu(1)
        x = self.embed(tokens, coords)
        yield x
        for block in self.blocks:
            x = self._run(block, x, rotate, mask, attend)
            yield x
