"""A task's examples: draw and check them, and keep the fixed examples that stand in the place of a corpus store."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.settings import SPLITS, CorpusSettings
from data_modules.store import SplitCounts, Store, StoreInfo
from data_modules.store.stream import TokenStream
from data_modules.tasks import TASKS, Drawn, TaskFunction, load_task
from data_modules.windows import IGNORED, Feed, LabelKey
from hrope.core.errors import HropeError
from hrope.core.files import atomic_write
from hrope.core.seeds import derive_rng

VOCAB_SIZE = 256
LONGEST = 8192  # tokens in an example
EXAMPLES_FILE = "examples.zlib"
SIZES = (1, 2, 4)
# The file holds this many fixed examples of each split and size, in that order. The examples under "train" are never
# trained on. They give the context, the density of random boundaries and the best constant guess.
COUNT = 500
_MOST_DRAWS = 1000  # for one training example that fits the context


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    starts: np.ndarray  # of the paragraphs
    answers: np.ndarray  # the positions of the scored tokens, in order

    @classmethod
    def of(cls, paragraphs: Sequence[Sequence[int]], answers: list[int]) -> "Example":
        starts = [0, *accumulate(map(len, paragraphs[:-1]))]
        return cls(*(np.array(values, np.int64) for values in (list(chain(*paragraphs)), starts, answers)))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def stream(self) -> TokenStream:
        """The example as a document, in which each paragraph is one sentence."""
        return TokenStream(self.tokens, self.starts[:1], self.starts, self.starts, {}, np.ones_like(self.tokens))

    def as_bytes(self) -> bytes:
        """The lengths of the three arrays, and then their values. Equal examples have equal bytes, on any machine."""
        arrays = self.tokens, self.starts, self.answers
        return np.concatenate((list(map(len, arrays)), *arrays)).astype("<u2").tobytes()


def _from_bytes(data: bytes) -> Iterator[Example]:
    """Read examples whose bytes were joined."""
    numbers = np.frombuffer(data, "<u2").astype(np.int64)
    while len(numbers):
        _, *arrays, numbers = np.split(numbers, np.cumsum([3, *numbers[:3]]))
        yield Example(*arrays)


def as_arrays(
    examples: Sequence[tuple[Example, LabelKey]], feed: Feed, length: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens, coordinates and targets of some examples, padded at the end to `length` or to the longest example.

    A target is the next token if that token is an answer, and is ignored otherwise.
    """
    length = length or max(len(example) for example, _ in examples)
    tokens = np.zeros((len(examples), length), np.int64)
    targets = np.full_like(tokens, IGNORED)
    coords = []
    for row, (example, key) in enumerate(examples):
        tokens[row, : len(example)] = example.tokens
        targets[row, example.answers - 1] = example.tokens[example.answers]
        coords.append(feed(example.stream, 0, len(example), key).take(np.arange(length), axis=0, mode="clip"))
    return tokens, np.stack(coords), targets


@lru_cache(maxsize=1)  # each micro-batch of a step asks for the same examples
def step_examples(task: str, seed: int, step: int, count: int, context: int) -> list[Example]:
    """The training examples of a step. One that is longer than the context, at most one in 1,500, is drawn again."""
    function = load_task(task)
    rng = derive_rng(seed, "task", step)
    examples = []
    for _ in range(count * _MOST_DRAWS):
        example = _draw(task, function, rng, 1)
        if len(example) <= context:
            examples.append(example)
        if len(examples) == count:
            return examples
    raise HropeError(f"The examples of task={task} keep growing. Its function must keep no state between calls.")


def _draw(task: str, function: TaskFunction, rng: np.random.Generator, size: int) -> Example:
    """Call a task's function, and refuse a malformed example."""
    try:
        drawn = function(rng, size)
    except Exception as error:  # a user's code may fail in any way
        raise HropeError(f"task={task} failed at size {size} ({type(error).__name__}: {error}).") from error
    try:
        return _checked(drawn)
    except ValueError as fault:
        raise HropeError(
            f"task={task} gave a malformed example at size {size}: {fault}. It returned {drawn!r:.200}"
        ) from None


def _checked(drawn: Drawn) -> Example:
    """The example that a task's function returned, or a ValueError that says what is wrong with it."""
    try:
        paragraphs, answers = drawn
        paragraphs = list(map(list, paragraphs))
        answers = list(answers)
    except (TypeError, ValueError):
        raise ValueError("it must be a list of lists of token ids, and a list of the answers' positions") from None
    if not paragraphs or not all(paragraphs):
        raise ValueError("it needs a paragraph, and every paragraph needs a token")
    if not answers:
        raise ValueError("it has no answers, so nothing would be scored")
    tokens = list(chain(*paragraphs))
    for what, values in (("token ids", tokens), ("answers", answers)):
        for kind in set(map(type, values)):
            if kind is bool or not issubclass(kind, int | np.integer):
                raise ValueError(f"its {what} must be integers, not {kind.__name__}")
    if len(tokens) > LONGEST:
        raise ValueError(f"it has {len(tokens):,} tokens, and may have {LONGEST:,}")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < VOCAB_SIZE:
            raise ValueError(f"the token id {token} is out of range; ids run from 0 to {VOCAB_SIZE - 1}")
    for answer in (min(answers), max(answers)):
        if not 1 <= answer < len(tokens):
            raise ValueError(
                f"the answer position {answer} is outside 1 to {len(tokens) - 1}. Positions count from 0 through "
                "all paragraphs, and nothing precedes the first token to predict it from"
            )
    if len(set(answers)) < len(answers):
        raise ValueError("it lists an answer position twice")
    return Example.of(paragraphs, sorted(answers))


@dataclass(frozen=True)
class _TaskSplit:
    """Stands for a store's `Split`. The statistics treat the examples with one index, of all sizes, as one document."""

    examples: list[Example]  # of size 1

    def __len__(self) -> int:
        return COUNT

    def document(self, index: int, max_tokens: int | None = None) -> TokenStream:
        return self.examples[index].stream

    @property
    def origins(self) -> list[dict[str, str]]:
        return [dict.fromkeys(("id", "source"), f"example {index}") for index in range(COUNT)]


class TaskExamples(Store):
    """A task's fixed examples, which are the same for every seed.

    A run keeps a copy, so that measuring the run needs none of the task's code.
    """

    def __init__(self, task: str, data: bytes) -> None:
        self.task = task
        self.data = data
        self.left_out = frozenset()
        stored = _from_bytes(data)
        self.examples = {split: {size: list(islice(stored, COUNT)) for size in SIZES} for split in SPLITS}
        paragraphs = [np.diff(example.starts, append=len(example)) for example in self.examples["train"][1]]
        lengths = Counter(sorted(np.concatenate(paragraphs).tolist()))
        self.info = StoreInfo(
            fingerprint=_fingerprint(data),
            settings=CorpusSettings(name=task.rpartition(".")[2]),
            layout="lines",
            vocab_size=VOCAB_SIZE,
            axes=[],
            splits={split: _counts(by_size[1]) for split, by_size in self.examples.items()},
            lengths=dict.fromkeys(("paragraph", "sentence"), lengths),
            notes={},
            warnings=[],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self.task, self.data)

    def split(self, name: str) -> Any:
        return _TaskSplit(self.examples[name][1])

    def checked(self, splits: tuple[str, ...] = SPLITS) -> "TaskExamples":
        """`read_examples` has checked the examples already."""
        return self

    def copy_held_out(self, target: Path) -> None:
        with atomic_write(target / EXAMPLES_FILE) as file:
            file.write(zlib.compress(self.data))

    def example(self, name: str, size: int) -> Example:
        """The example with a name such as "test/17"."""
        split, index = name.split("/")
        return self.examples[split][size][int(index)]

    def longest(self, size: int) -> int:
        """The tokens in the longest example of that size. At size 1, that is the training context."""
        return max(len(example) for by_size in self.examples.values() for example in by_size[size])

    def guess(self, size: int) -> int:
        """The commonest answer token. It is taken from other examples than the measured ones."""
        answers = [example.tokens[example.answers] for example in self.examples["train"][size]]
        return int(np.bincount(np.concatenate(answers)).argmax())

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """A built-in task's token ids are shown as characters, and a user's as numbers."""
        return [chr(token) if self.task in TASKS else f"{token} " for token in tokens]

    def read(self, text: str) -> Example:
        """Read an example that is written as `token_texts` shows it, with a paragraph on each line."""
        lines = filter(None, map(str.split, text.splitlines()))
        with suppress(ValueError):
            paragraphs = [list(map(ord, "".join(words)) if self.task in TASKS else map(int, words)) for words in lines]
            if paragraphs and all(0 <= token < VOCAB_SIZE for token in chain(*paragraphs)):
                return Example.of(paragraphs, [])
        kind = "characters" if self.task in TASKS else f"token ids below {VOCAB_SIZE}, with spaces between them"
        raise HropeError(f"A run on task={self.task} reads {kind}, and a paragraph on each line.")


@cache
def _opened(task: str, data: bytes) -> TaskExamples:
    """The runs on a task share one copy of its examples in memory."""
    return TaskExamples(task, data)


def _counts(examples: list[Example]) -> SplitCounts:
    paragraphs = sum(len(example.starts) for example in examples)
    return SplitCounts(documents=COUNT, paragraphs=paragraphs, sentences=paragraphs, tokens=sum(map(len, examples)))


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def draw_examples(task: str) -> TaskExamples:
    """Draw a task's fixed examples. Each split and size has a random stream of its own, which no training run uses."""
    return _draw_examples(task, load_task(task))


@cache  # by the function too, since a notebook may import an edited task again
def _draw_examples(task: str, function: TaskFunction) -> TaskExamples:
    def drawn(split: str, size: int) -> bytes:
        rng = derive_rng(0, "fixed examples", split, size)
        return b"".join(_draw(task, function, rng, size).as_bytes() for _ in range(COUNT))

    data = b"".join(drawn(split, size) for split in SPLITS for size in SIZES)
    if not data.startswith(drawn(SPLITS[0], SIZES[0])):
        raise HropeError(
            f"task={task} gave other examples from the same generator, so no two runs would see the same ones. "
            "Draw every random number from the function's first argument, and keep no state between calls."
        )
    return _opened(task, data)


def read_examples(task: str, folder: Path, fingerprint: str) -> TaskExamples:
    """Open a run's copy of the fixed examples."""
    with suppress(OSError, zlib.error):
        data = zlib.decompress((folder / EXAMPLES_FILE).read_bytes())
        if _fingerprint(data) == fingerprint:
            return _opened(task, data)
    raise HropeError(f"{folder / EXAMPLES_FILE} is missing or damaged. The run's training command restores it.")
