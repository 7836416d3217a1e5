"""A task's fixed examples, which stand where a run on text has its corpus store."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.settings import SPLITS, CorpusSettings
from data_modules.store import SplitCounts, Store, StoreInfo
from data_modules.store.stream import TokenStream
from data_modules.tasks import TASKS, load_task
from data_modules.tasks.example import VOCAB_SIZE, Example, TaskFunction, draw, from_bytes
from hrope.core.errors import HropeError, unknown_choice
from hrope.core.files import atomic_write
from hrope.core.seeds import derive_rng

EXAMPLES_FILE = "examples.zlib"
SIZES = (1, 2, 4)
# The file holds this many examples of each split and size, in that order. Those under "train" are never trained on.
# They give the context, the density of random boundaries and the best constant guess.
COUNT = 500


@dataclass(frozen=True)
class TaskSplit:
    """A split's examples by size. The statistics treat the examples with one index as one document."""

    by_size: dict[int, list[Example]]

    def __len__(self) -> int:
        return COUNT

    def document(self, index: int, max_tokens: int | None = None) -> TokenStream:
        return self.by_size[1][index].stream

    @property
    def origins(self) -> list[dict[str, str]]:
        return [dict.fromkeys(("id", "source"), f"example {index}") for index in range(COUNT)]


class TaskExamples(Store):
    """They are the same for every seed. A run keeps a copy, so that measuring it needs none of the task's code."""

    def __init__(self, task: str, data: bytes) -> None:
        self.task, self.data, self.left_out = task, data, frozenset()
        examples = iter(from_bytes(data))
        self.examples = {split: {size: [next(examples) for _ in range(COUNT)] for size in SIZES} for split in SPLITS}
        self.split: Any = self._open_split
        lengths = Counter(int(n) for each in self.examples["train"][1] for n in np.diff(each.starts, append=len(each)))
        self.info = StoreInfo(
            fingerprint=_fingerprint(data),
            settings=CorpusSettings(name=task.rpartition(".")[2]),
            layout="lines",
            vocab_size=VOCAB_SIZE,
            axes=[],
            splits={split: _counts(by_size[1]) for split, by_size in self.examples.items()},
            lengths={axis: dict(sorted(lengths.items())) for axis in ("paragraph", "sentence")},
            notes={},
            warnings=[],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self.task, self.data)

    def _open_split(self, name: str) -> Any:
        if name not in SPLITS:
            raise unknown_choice("split", name, SPLITS)
        return TaskSplit(self.examples[name])

    def checked(self, splits: tuple[str, ...] = SPLITS) -> "TaskExamples":
        """`read_examples` has checked them already."""
        return self

    def copy_held_out(self, target: Path) -> None:
        with atomic_write(target / EXAMPLES_FILE) as file:
            file.write(zlib.compress(self.data))

    def example(self, name: str, size: int) -> Example:
        """The example of a name such as "test/17"."""
        split, index = name.split("/")
        return self.examples[split][size][int(index)]

    def longest(self, size: int) -> int:
        """The tokens in the longest example of that size. At size 1, that is the training context."""
        return max(len(example) for by_size in self.examples.values() for example in by_size[size])

    def guess(self, size: int) -> int:
        """The commonest answer token, among other examples than those that are measured."""
        return int(np.bincount(np.concatenate([e.tokens[e.answers] for e in self.examples["train"][size]])).argmax())

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """A built-in task's ids are shown as characters, and a user's as numbers."""
        return [chr(token) if self.task in TASKS else f"{token} " for token in tokens]

    def read(self, text: str) -> Example:
        """Read an example that is written as `token_texts` shows it, with a paragraph on each line."""
        lines = [words for line in text.splitlines() if (words := line.split())]
        try:
            paragraphs = [np.array(list(map(ord, "".join(w)) if self.task in TASKS else map(int, w))) for w in lines]
            tokens = np.concatenate(paragraphs)
            if not 0 <= tokens.min() <= tokens.max() < VOCAB_SIZE:
                raise ValueError
        except ValueError:
            kind = "characters" if self.task in TASKS else f"token ids below {VOCAB_SIZE}, with spaces between them"
            raise HropeError(f"A run on task={self.task} reads {kind}, and a paragraph on each line.") from None
        return Example(tokens, np.cumsum([0, *map(len, paragraphs[:-1])]), np.zeros(0, np.int64))


@cache
def _opened(task: str, data: bytes) -> TaskExamples:
    """The runs on a task share one copy in memory."""
    return TaskExamples(task, data)


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _counts(examples: list[Example]) -> SplitCounts:
    paragraphs, tokens = sum(len(example.starts) for example in examples), sum(map(len, examples))
    return SplitCounts(documents=len(examples), paragraphs=paragraphs, sentences=paragraphs, tokens=tokens)


def draw_examples(task: str) -> TaskExamples:
    """Each split and size has a random stream of its own, which no training run uses."""
    return _draw_examples(task, load_task(task))


@cache
def _draw_examples(task: str, function: TaskFunction) -> TaskExamples:
    def drawn(split: str, size: int) -> bytes:
        rng = derive_rng(0, "fixed examples", split, size)
        return b"".join(draw(task, function, rng, size).as_bytes() for _ in range(COUNT))

    data = b"".join(drawn(split, size) for split in SPLITS for size in SIZES)
    if not data.startswith(drawn(SPLITS[0], SIZES[0])):
        raise HropeError(
            f"task={task} gave other examples from the same generator, so no two runs would see the same ones. "
            "Draw every random number from the function's first argument, and keep no state between calls."
        )
    return _opened(task, data)


def read_examples(task: str, folder: Path, fingerprint: str) -> TaskExamples:
    """Open a run's copy."""
    try:
        data = zlib.decompress((folder / EXAMPLES_FILE).read_bytes())
    except (OSError, zlib.error):
        data = b""
    if _fingerprint(data) != fingerprint:
        raise HropeError(f"{folder / EXAMPLES_FILE} is missing or damaged. The run's training command restores it.")
    return _opened(task, data)
