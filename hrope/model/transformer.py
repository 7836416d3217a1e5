"""A pre-norm decoder with tied embeddings. It knows position only through its encoding."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from hrope.config import ModelSettings
from hrope.core.seeds import derive_seed
from hrope.encodings.interface import INIT_STD
from hrope.model.attention import Observer, Positions, attend, named_coords, prepare
from hrope.model.decoder import Decoder
from hrope.model.kernels import Linear, squared_relu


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

    def project(self, normed: Tensor) -> list[Tensor]:
        """Return the queries, keys and values [batch, heads, time, head_dim] of the normalised input."""
        return [part.transpose(1, 2) for part in self.qkv(normed).unflatten(-1, (3, self.heads, -1)).unbind(2)]

    def update(self, x: Tensor, attended: Tensor) -> Tensor:
        """The residual stream after this block, given what its heads read."""
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        inner = self.mlp_in(self.mlp_norm(x))
        inner = functional.gelu(inner) if self.is_gelu else squared_relu(inner, self.training)
        return x + self.dropout(self.mlp_out(inner))

    def forward(self, x: Tensor, positions: Positions, observer: Observer | None = None) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = self.project(normed)
        attended = attend(q, k, v, normed, positions, observer)
        return x if attended is None else self.update(x, attended)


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
        self._add_encodings(seed)
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.final_norm = nn.LayerNorm(settings.width, bias=False)
        self._initialise(seed)

    def _initialise(self, seed: int) -> None:
        """Draw each matrix from a generator of its own, so that variants agree on every matrix that they share."""
        for name, weight in self.named_parameters():
            if name.startswith("positions."):  # an encoding initialises itself
                continue
            if name.endswith("_out.weight") and self.settings.zero_init:
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                shrink = math.sqrt(2 * len(self.blocks)) if name.endswith("_out.weight") else 1
                generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
                nn.init.normal_(weight, std=INIT_STD / shrink, generator=generator)

    @property
    def head(self) -> Tensor:
        return self.embedding.weight

    def residual_stream(self, tokens: Tensor, coords: Tensor, observer: Observer | None = None) -> Iterator[Tensor]:
        axes, time = list(self.settings.axes), tokens.shape[1]
        x, added = self.embedding(tokens), self.encoding().embed(named_coords(self.encoding(), axes, coords))
        x = self.dropout(x if added is None else x + added[..., -time:, :].to(x.dtype))
        yield x
        for layer, block in enumerate(self.blocks):
            if layer == 0 or not self.encoding().shared:
                encoding = self.encoding(layer)
                positions = prepare(encoding, named_coords(encoding, axes, coords), time, is_fused=observer is None)
            x = self._run(block, x, positions, observer)
            yield x
