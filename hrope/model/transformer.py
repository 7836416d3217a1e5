"""A pre-norm decoder with tied embeddings. It knows position only through its scheme."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hrope.config import ModelSettings
from hrope.core.seeds import derive_seed
from hrope.model.kernels import Linear, causal_attention, squared_relu
from hrope.model.loss import chunked_cross_entropy
from hrope.positions.rotary import Rotation
from hrope.positions.schemes import INIT_STD, build_scheme


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.activation = functional.gelu if settings.activation == "gelu" else squared_relu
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
        return x + self.dropout(self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x)))))

    def forward(self, x: Tensor, rotate: Rotation | None, mask: Tensor | None) -> Tensor:
        queries, keys, values = self.project(x, rotate)
        if mask is None:
            return self.update(x, causal_attention(queries, keys, values))
        return self.update(x, functional.scaled_dot_product_attention(queries, keys, values, mask.to(queries.dtype)))


def _run_block(block: nn.Module, x: Tensor, rotate: Rotation | None, mask: Tensor | None) -> Tensor:
    return block(x, rotate, mask)


class Transformer(nn.Module):
    """The language model. Its methods take tokens [batch, time] and their coords [batch, time, axes]."""

    def __init__(
        self,
        settings: ModelSettings,
        vocab_size: int,
        auto_bases: Mapping[str, float] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.settings, self.auto_bases = settings, dict(auto_bases or {})
        self.activation_checkpointing = False
        self._compiled_block: Callable[..., Tensor] | None = None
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

    def residual_stream(self, tokens: Tensor, coords: Tensor) -> Iterator[Tensor]:
        """[batch, time, width]: the embeddings, then the output of each block."""
        rotate, mask = self.positions.rotation(coords), self.positions.bias(coords, coords)
        if mask is not None:
            mask = mask + torch.full(mask.shape[-2:], -math.inf, device=mask.device).triu(1)
        x = self.embed(tokens, coords)
        yield x
        run = self._compiled_block if self._compiled_block and self.training else _run_block
        for block in self.blocks:
            if self.activation_checkpointing and self.training:
                x = checkpoint(run, block, x, rotate, mask, use_reentrant=False)
            else:
                x = run(block, x, rotate, mask)
            yield x

    def hidden(self, tokens: Tensor, coords: Tensor) -> Tensor:
        for state in self.residual_stream(tokens, coords):
            last = state
        return self.final_norm(last)

    def forward(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Logits [batch, time, vocab]. Training never forms them; it calls `loss`."""
        return functional.linear(self.hidden(tokens, coords), self.embedding.weight)

    def loss(self, tokens: Tensor, coords: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy in nats, summed over the targets that are not negative."""
        hidden, compiled = self.hidden(tokens, coords).flatten(0, 1), self.training and bool(self._compiled_block)
        return chunked_cross_entropy(hidden, self.embedding.weight, targets.flatten(), compiled)

    def compile_training(self, enabled: bool = True) -> None:
        """Compile what a training step runs. All blocks share one compiled graph, and the weights keep their names."""
        self._compiled_block = torch.compile(_run_block, fullgraph=True, dynamic=False) if enabled else None
