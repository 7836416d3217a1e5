"""What training and the analyses ask of a language model: one trained from scratch, or a graft."""

from collections.abc import Callable, Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from data_modules.settings import TOKEN_COLUMN
from hrope.config import ModelSettings
from hrope.encodings.build import build_encodings
from hrope.encodings.interface import Encoding, overrides
from hrope.model.attention import Observer, allows_cache
from hrope.model.loss import chunked_cross_entropy


def prepend_start(start_token: int | None, tokens: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
    """Put the start token, if there is one, before tokens [..., time] and their coords [..., time, axes].

    It shares the first token's paragraph and sentence, and lies one position before it.
    """
    if start_token is None:
        return tokens, coords
    first = coords[..., :1, :].sum(dim=-2, keepdim=True)  # the sum gives zeros for an empty text
    first[..., TOKEN_COLUMN] -= 1
    return functional.pad(tokens, (1, 0), value=start_token), torch.cat((first, coords), dim=-2)


class Decoder(nn.Module):
    """A causal language model. Its methods take tokens [batch, time] and their coords [batch, time, axes]."""

    positions: Encoding | nn.ModuleList  # the one encoding of all layers, or one for each
    final_norm: Callable[[Tensor], Tensor]
    start_token: int | None = None  # read before each window, and left out of the hidden states and logits

    def __init__(self, settings: ModelSettings, vocab_size: int, auto_bases: Mapping[str, float] | None) -> None:
        super().__init__()
        self.settings, self.vocab_size, self.auto_bases = settings, vocab_size, dict(auto_bases or {})
        self.activation_checkpointing = False
        self._compiled_block: Callable[..., Tensor] | None = None

    def _add_encodings(self, seed: int) -> None:
        encodings = build_encodings(self.settings, self.auto_bases, seed)
        self.positions = encodings[0] if encodings[0].shared else nn.ModuleList(encodings)

    def encoding(self, layer: int = 0) -> Encoding:
        return cast(Encoding, self.positions if isinstance(self.positions, Encoding) else self.positions[layer])

    @property
    def allows_cache(self) -> bool:
        """Whether `residual_stream` can run a window's last tokens alone, beside a KV cache of the others."""
        return allows_cache(self.encoding())

    @property
    def start_length(self) -> int:
        """How many tokens the model reads before a window: 1 if it has a start token, or else 0."""
        return int(self.start_token is not None)

    @property
    def head(self) -> Tensor:
        """The matrix [vocab, width] that maps the final hidden states to the logits."""
        raise NotImplementedError

    def residual_stream(self, tokens: Tensor, coords: Tensor, observer: Observer | None = None) -> Iterator[Tensor]:
        """The embeddings, then each block's output: [batch, time, width]. The caller prepends any start token.

        `tokens` may be only the last ones of `coords`, if the observer has the keys and values of the others.
        """
        raise NotImplementedError

    def frequencies(self) -> dict[str, Tensor]:
        """The rotary frequencies of each axis that has some. Layers that differ in theirs each add their own."""
        ladders: dict[str, dict[tuple[float, ...], Tensor]] = {}
        for layer in range(self.settings.layers):
            for axis, ladder in self.encoding(layer).frequencies().items():
                ladders.setdefault(axis, {})[tuple(ladder.tolist())] = ladder
        return {axis: torch.cat(list(distinct.values())) for axis, distinct in ladders.items()}

    def channel_axes(self, layer: int) -> list[str] | None:
        """For each channel of a query, the axis that rotates it, or "unrotated"; None if the logits do not split so."""
        encoding = self.encoding(layer)
        has_other_bias = overrides(encoding, "bias") and tuple(encoding.axes) != ("token",)
        return encoding.channel_axes() if self.allows_cache and not has_other_bias else None

    def hidden(self, tokens: Tensor, coords: Tensor) -> Tensor:
        for state in self.residual_stream(*prepend_start(self.start_token, tokens, coords)):
            last = state
        return self.final_norm(last[:, self.start_length :])

    def forward(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Logits [batch, time, vocab]. Training never forms them; it calls `loss`."""
        return functional.linear(self.hidden(tokens, coords), self.head)

    def loss(self, tokens: Tensor, coords: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy in nats, summed over the targets that are not negative."""
        hidden, compiled = self.hidden(tokens, coords).flatten(0, 1), self.training and bool(self._compiled_block)
        return chunked_cross_entropy(hidden, self.head, targets.flatten(), compiled)

    def compile_training(self, enabled: bool = True) -> None:
        """Compile what a training step runs. All blocks share one compiled graph, and the weights keep their names."""
        is_whole = self.allows_cache  # else the block runs an encoding's own code, which may break the graph
        self._compiled_block = torch.compile(_call, fullgraph=is_whole, dynamic=False) if enabled else None

    def _run(self, block: nn.Module, *inputs: object) -> Tensor:
        if not self.training:
            return block(*inputs)
        run = self._compiled_block or _call
        return (
            checkpoint(run, block, *inputs, use_reentrant=False)
            if self.activation_checkpointing
            else run(block, *inputs)
        )


def _call(block: nn.Module, *inputs: object) -> Tensor:
    return block(*inputs)
