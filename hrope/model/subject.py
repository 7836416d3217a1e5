"""A subject is a model that the analyses can measure: one of our runs, or a pretrained model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from data_modules.heldout import Window, held_out_documents
from data_modules.store import Store
from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows
from hrope.config import EvaluationDefaults
from hrope.encodings.traits import Traits
from hrope.model.capture import Continuation
from hrope.model.text_model import TextModel


class Subject(TextModel, Protocol):
    """A `TextModel` with held-out text to measure it on, and the facts about it that the analyses need."""

    seed: int
    checkpoint: str | int = "last"
    context: int  # the length of the windows that it is measured on
    training_context: int | None  # None where that is not known
    task: str | None = None  # the one that it was trained on; its `corpus` then holds examples
    has_corpus: bool
    corpus: Store  # the text that it is measured on, if `has_corpus`
    defaults: EvaluationDefaults
    measurements: Path  # the folder that keeps what has been measured

    @property
    def traits(self) -> Traits: ...

    @property
    def step(self) -> int | None: ...

    @property
    def fingerprint(self) -> str:
        """A hash that changes with anything about the model or its text that a measurement depends on."""

    def caveats(self) -> Iterator[str]:
        """What must be said beside every result of this model."""
        return iter(())

    def top_frequency(self, axis: str) -> float:
        """The fastest rotary frequency of an axis, which decides how far out a well is looked for."""
        return 1.0

    def frequencies(self) -> dict[str, Tensor]:
        """The rotary frequencies of each axis that has some."""

    def position_table(self) -> Tensor:
        """The vectors that an additive model adds at each position: [positions, width]."""

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window:
        """A span of a document with its coordinates. `rule` is (axis, name of a label rule), in place of its own."""

    def after_prefix(self, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
        """Run a prefix once, and return a function that gives the hidden states of any continuation."""

    def windows(self, split: str = "test") -> Iterator[Window]:
        """The held-out windows that the analyses see by default."""
        limits = self.defaults.max_windows, self.defaults.max_documents
        for document in held_out_documents(self.corpus, split, self.context, *limits):
            yield from self.windows_of(document.load(), document.name)

    def windows_of(self, document: TokenStream, name: str, rule: tuple[str, str] | None = None) -> Iterator[Window]:
        """One document, cut into consecutive windows."""
        for start, stop in document_windows(len(document), self.context):
            yield self.window(document, name, start, stop, rule)

    def release(self) -> None:
        """Free the weights. They are read again when they are next needed."""
        vars(self).pop("model", None)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process loads the weights and any outside code itself."""
        return {key: value for key, value in vars(self).items() if key not in ("model", "labeller")}
