"""A subject is a model that the analyses can measure: one of our runs, or a pretrained model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from tokenizers import Tokenizer
from torch import Tensor

from data_modules.heldout import Window, held_out_documents
from data_modules.settings import Layout
from data_modules.store import Store
from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows
from hrope.config import Description, EvaluationDefaults
from hrope.core.errors import HropeError
from hrope.encodings.build import Traits
from hrope.model.capture import KVCache, ScoreFactors, log_attention_by_layer
from hrope.model.edits import edit_boundary
from hrope.model.loss import next_token_losses
from hrope.model.transformer import Transformer


class Subject(Protocol):
    """A model with held-out text to measure it on. A class that inherits from this gets the methods with a body."""

    name: str
    model: Any  # read when it is first used
    seed: int
    checkpoint: str | int = "last"
    device: str
    axes: list[str]  # the columns of `coords`
    attention_shape: tuple[int, int]  # layers and heads
    description: Description
    context: int  # the length of the windows that the model is measured on
    training_context: int | None  # None where that length is not known
    task: str | None = None  # the task that the model was trained on; `corpus` then holds examples
    has_corpus: bool
    corpus: Store  # the text that the model is measured on, if `has_corpus`
    defaults: EvaluationDefaults
    measurements: Path  # the folder that keeps what has been measured

    # Facts about the model.

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def step(self) -> int | None: ...

    @property
    def fingerprint(self) -> str:
        """A hash that changes with anything about the model or its text that a measurement depends on."""

    def sees(self, axis: str) -> bool:
        """Whether that coordinate can change the model's output."""

    def caveats(self) -> Iterator[str]:
        """Yield what must be said beside every result of this model."""
        return iter(())

    def top_frequency(self, axis: str) -> float:
        """Return the fastest rotary frequency of an axis, which decides how far out a well is looked for."""
        return 1.0

    def frequencies(self) -> dict[str, Tensor]:
        """Return the rotary frequencies of each axis that has some."""
        return self.transformer.frequencies()

    def position_table(self) -> Tensor:
        """Return the vectors that an additive model adds at each position: [positions, width]."""
        table = self.transformer.encoding().embed({"token": torch.arange(self.context, device=self.device)[None]})
        if table is None:
            raise HropeError(f"{self.name} adds no position table to its embeddings.")
        return table[0].detach()

    # One text's tokens and coordinates.

    def encode(self, text: str, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """Return tokens [time] and their coords [time, axes]. `layout` says what marks a paragraph, as in a corpus."""

    def tokenise(self, text: str) -> list[int]:
        """Return the tokens of a piece of text. A leading space counts once, though Llama 2's tokenizer adds one."""
        word = self.tokenizer.encode("a", add_special_tokens=False).ids
        if " " in self.decode(word + word):
            text = text.removeprefix(" ")
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Tensor | Sequence[int] | int) -> str:
        """Return the text of some tokens, or of a single one."""
        return self.tokenizer.decode(torch.as_tensor(tokens).reshape(-1).tolist(), skip_special_tokens=False)

    def structure_of(self, tokens: Tensor) -> TokenStream:
        """Return these tokens with the sentences and paragraphs that their text shows."""

    def merge(self, coords: Tensor, at: int, axis: str = "paragraph") -> Tensor:
        """Return new coordinates without the boundary before token `at`. The other axes stay as they are."""
        return self._edit("merge", coords, at, axis)

    def split(self, coords: Tensor, at: int, axis: str = "paragraph") -> Tensor:
        """Return new coordinates with a boundary before token `at`. The other axes stay as they are."""
        return self._edit("split", coords, at, axis)

    def _edit(self, kind: str, coords: Tensor, at: int, axis: str) -> Tensor:
        editable = [name for name in self.axes if name != "token" and self.sees(name)]
        if axis not in editable:
            choices = f"Choices: {', '.join(editable)}." if editable else "It is fed no segments at all."
            raise HropeError(f"{self.name} has no {axis} boundaries to {kind}. {choices}")
        settings = self.description.settings
        # A nested sentence index begins again in each paragraph, and the edit must end there.
        is_nested = axis == "sentence" and settings.get("model.indexing") == "nested"
        enclosing = coords[:, 0] if is_nested and settings.get("model.axes.paragraph.rule") == "real" else None
        return edit_boundary(kind, coords, self.axes.index(axis), int(at), enclosing)

    # Forward passes.

    @property
    def transformer(self) -> Transformer:
        """The model that the passes below run."""
        return self.model

    def log_attention_by_layer(
        self, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
    ) -> Iterator[Tensor]:
        """Yield each layer's log attention [batch, heads, queries, keys], for coords [batch, time, axes].

        The tokens are [time] if the whole batch shares them. A model that expects a start token reads one first. That
        token has no row or column, so each row lacks the share of attention that goes to it.
        """
        device = self.device
        return log_attention_by_layer(self.transformer, tokens.to(device), coords.to(device), first_query, cache)

    def attention(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Return all attention weights [layers, heads, time, time], for tokens [time] and coords [time, axes]."""
        return torch.stack([layer[0].exp() for layer in self.log_attention_by_layer(tokens, coords[None])])

    def scores(self, tokens: Tensor, coords: Tensor) -> dict[str, Tensor]:
        """Return the attention logits [layers, heads, time, time] in parts that add up to them.

        A rotary encoding has a part for each axis, and "unrotated" for the rest. Other encodings have "content" and
        "position". Later keys are not masked, and a start token is left out.
        """
        cache = KVCache(keeps_logits=True)
        list(self.log_attention_by_layer(tokens, coords[None], 0, cache))
        return ScoreFactors(cache.logits, self.transformer).parts()

    @torch.no_grad()
    def token_losses(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Return the loss of each token but the first, in nats: [time - 1], or [batch, time - 1] for a batch."""
        model = self.transformer
        tokens = tokens.to(self.device)
        batch = torch.atleast_2d(tokens)
        hidden = model.hidden(batch[:, :-1], coords.to(self.device).expand(*batch.shape, -1)[:, :-1])
        return next_token_losses(hidden, model.head, tokens)

    # The held-out text.

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window:
        """Cut a span of a document, with its coordinates. `rule` names an axis and another label rule for it."""

    def windows_of(self, document: TokenStream, name: str, rule: tuple[str, str] | None = None) -> Iterator[Window]:
        """Cut one document into consecutive windows."""
        for start, stop in document_windows(len(document), self.context):
            yield self.window(document, name, start, stop, rule)

    def windows(self, split: str = "test") -> Iterator[Window]:
        """Yield the held-out windows that the analyses see by default."""
        limits = self.defaults.max_windows, self.defaults.max_documents
        for document in held_out_documents(self.corpus, split, self.context, *limits):
            yield from self.windows_of(document.load(), document.name)

    def release(self) -> None:
        """Free the weights. They are read again when they are next needed."""
        vars(self).pop("model", None)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process loads the weights and any outside code itself."""
        return {key: value for key, value in vars(self).items() if key not in ("model", "labeller")}
