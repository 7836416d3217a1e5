"""What can be asked of a model about one text: its tokens, attention and losses, and edits of its boundaries."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from tokenizers import Tokenizer
from torch import Tensor

from data_modules.settings import Layout
from data_modules.store.stream import TokenStream
from hrope.config import Description
from hrope.core.errors import HropeError
from hrope.model.capture import KVCache
from hrope.model.scores import ScoreFactors
from hrope.positions.edits import edit_boundary


class TextModel(Protocol):
    """The calls that a notebook uses. A class that inherits from this gets the methods that have a body."""

    name: str
    device: str
    axes: list[str]  # the columns of `coords`
    attention_shape: tuple[int, int]  # layers and heads
    description: Description

    @property
    def tokenizer(self) -> Tokenizer: ...

    def sees(self, axis: str) -> bool:
        """Whether that coordinate can change the model's output."""

    def log_attention_by_layer(
        self, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
    ) -> Iterator[Tensor]:
        """Each layer's log attention [batch, heads, queries, keys], for coords [batch, time, axes] and their tokens.

        The tokens are [time] if the whole batch shares them. A model that expects a start token reads one first. It
        has no row or column, so each row lacks the share of attention that goes to it.
        """

    def token_losses(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """The loss of each token but the first, in nats: [time - 1]. A batch of windows gives a batch of those."""

    def attention(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """All attention weights [layers, heads, time, time], for tokens [time] and coords [time, axes]."""
        return torch.stack([layer[0].exp() for layer in self.log_attention_by_layer(tokens, coords[None])])

    def score_factors(self, tokens: Tensor, coords: Tensor) -> ScoreFactors:
        """The queries and keys of every head, for tokens [time] and coords [time, axes]."""

    def encode(self, text: str, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """Tokens [time] and their coordinates [time, axes]. `layout` says what marks a paragraph, as in a corpus."""

    def structure_of(self, tokens: Tensor) -> TokenStream:
        """These tokens, with the sentences and paragraphs that their text shows."""

    def scores(self, tokens: Tensor, coords: Tensor) -> dict[str, Tensor]:
        """The attention logits [layers, heads, time, time] in parts that add up to them.

        A rotary encoding has one for each axis, and "unrotated" for the rest. Others have "content" and "position".
        Later keys are not masked, and a start token is left out.
        """
        return self.score_factors(tokens, coords).parts()

    def merge(self, coords: Tensor, at: int, axis: str = "paragraph") -> Tensor:
        """New coordinates without the boundary before token `at`. The other axes stay as they are."""
        return self._edit("merge", coords, int(at), axis)

    def split(self, coords: Tensor, at: int, axis: str = "paragraph") -> Tensor:
        """New coordinates with a boundary before token `at`. The other axes stay as they are."""
        return self._edit("split", coords, int(at), axis)

    def _edit(self, kind: str, coords: Tensor, at: int, axis: str) -> Tensor:
        editable = [name for name in self.axes if name != "token" and self.sees(name)]
        if axis not in editable:
            choices = f"Choices: {', '.join(editable)}." if editable else "It is fed no segments at all."
            raise HropeError(f"{self.name} has no {axis} boundaries to {kind}. {choices}")
        settings = self.description.settings
        # A nested sentence index begins again in each paragraph, and the edit must end there.
        nested = axis == "sentence" and settings.get("model.indexing") == "nested"
        enclosing = coords[:, 0] if nested and settings.get("model.axes.paragraph.rule") == "real" else None
        return edit_boundary(kind, coords, self.axes.index(axis), at, enclosing)

    def tokenise(self, text: str) -> list[int]:
        """The tokens of a piece of text. A leading space counts once, though Llama 2's tokenizer adds its own."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        adds_space = " " in self.decode(2 * encode("a").ids)
        return encode(text.removeprefix(" ") if adds_space else text).ids

    def decode(self, tokens: Tensor | Sequence[int] | int) -> str:
        """The text of some tokens, or of a single one."""
        return self.tokenizer.decode(torch.as_tensor(tokens).reshape(-1).tolist(), skip_special_tokens=False)
