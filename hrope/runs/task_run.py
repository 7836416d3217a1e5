"""A run that was trained on a task. It has examples where other runs have text, and no tokenizer."""

from collections.abc import Iterator, Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor

from data_modules.heldout import Window
from data_modules.settings import Layout
from data_modules.store import Store
from data_modules.store.stream import TokenStream
from data_modules.tasks.examples import TaskExamples, read_examples
from hrope.core.errors import HropeError
from hrope.runs.manifest import MOST_REPEATS
from hrope.runs.run import Run


class TaskRun(Run):
    """`encode` reads an example with a paragraph on each line, and `windows` gives the examples of size 1."""

    task: str
    corpus: TaskExamples

    def _open_corpus(self) -> TaskExamples:
        return read_examples(self.task, self.folder, self.manifest.corpus_fingerprint)

    def _has_no_text(self) -> HropeError:
        return HropeError(f"{self.name} was trained on task={self.task}, so it has no tokenizer and reads no text.")

    def use_corpus(self, store: Store, cache_dir: str | None = None) -> None:
        if store is not self.corpus:
            raise self._has_no_text()

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if self.manifest.repeated_share > MOST_REPEATS:
            yield f"over {MOST_REPEATS:.0%} of the test examples of size 1 also occur in training, as the task has few"

    def windows_of(self, document: TokenStream, name: str, rule: tuple[str, str] | None = None) -> Iterator[Window]:
        yield self.window(document, name, 0, len(document), rule)

    def read(self, text: str, layout: Layout | None = None) -> TokenStream:
        return self.corpus.read(text).stream

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        return self.corpus.token_texts(tokens)

    def decode(self, tokens: Tensor | Sequence[int] | int) -> str:
        return "".join(self.token_texts(torch.as_tensor(tokens).reshape(-1).tolist())).strip()

    def structure_of(self, tokens: Tensor, text: str | None = None, layout: Layout | None = None) -> TokenStream:
        raise self._has_no_text()

    def generate(self, *_: object, **__: object) -> str:
        raise self._has_no_text()

    @property
    def tokenizer(self) -> Tokenizer:
        raise self._has_no_text()
