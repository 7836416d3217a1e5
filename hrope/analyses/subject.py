"""What an analysis may ask of a model, be it one of our runs or a pretrained one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from torch import Tensor

from data_modules.heldout import Window
from data_modules.store import Store
from data_modules.stream import TokenStream
from hrope.config import Description, EvaluationDefaults
from hrope.model.capture import Continuation, Prefix


class Subject(Protocol):
    name: str
    seed: int
    device: str
    context: int
    axes: list[str]  # the columns of `coords`
    defaults: EvaluationDefaults
    measurements: Path

    @property
    def has_corpus(self) -> bool: ...

    @property
    def is_rotary(self) -> bool: ...

    @property
    def is_additive(self) -> bool:
        """Whether it has a `position_table`."""
        ...

    @property
    def training_context(self) -> int | None: ...

    @property
    def position_limit(self) -> int | None:
        """How many positions it has, if they run out."""
        ...

    @property
    def corpus(self) -> Store: ...

    @property
    def description(self) -> Description: ...

    @property
    def step(self) -> int | None: ...

    @property
    def attention_shape(self) -> tuple[int, int]:
        """Layers and heads."""
        ...

    @property
    def fingerprint(self) -> str: ...

    def sees(self, axis: str) -> bool:
        """Whether that coordinate can change the output."""
        ...

    def top_frequency(self, axis: str) -> float: ...

    def frequencies(self) -> dict[str, Tensor]: ...

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window: ...

    def position_table(self) -> Tensor: ...

    def after_prefix(self, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation: ...

    def tokenise(self, text: str) -> list[int]: ...

    def decode(self, tokens: Tensor) -> str: ...

    def attention_by_layer(
        self, tokens: Tensor, coords: Tensor, first_query: int = 0, prefix: Prefix | None = None
    ) -> Iterator[Tensor]:
        """[batch, heads, queries, keys] for tokens [time] and coords [batch, time, axes]."""
        ...

    def token_losses(self, tokens: Tensor, coords: Tensor) -> Tensor: ...

    def release(self) -> None:
        """Free the weights until they are needed again."""
        ...
