"""One example of a task, and the checks on what a task's function returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from data_modules.store.stream import TokenStream
from data_modules.windows import IGNORED, Feed
from hrope.core.errors import HropeError

VOCAB_SIZE = 256
LONGEST = 8192  # tokens in an example

Drawn = tuple[Sequence[Sequence[int]], Sequence[int]]  # paragraphs of token ids, and the positions of the answers
TaskFunction = Callable[[np.random.Generator, int], Drawn]


def letters(rng: np.random.Generator, alphabet: int, length: int) -> list[int]:
    """Draw the ASCII codes of random letters, from the first `alphabet` ones."""
    return (ord("a") + rng.integers(alphabet, size=length)).tolist()


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    starts: np.ndarray  # of the paragraphs
    answers: np.ndarray  # the positions of the scored tokens, in order

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def stream(self) -> TokenStream:
        """The example as a document, in which each paragraph is one sentence."""
        return TokenStream(self.tokens, self.starts[:1], self.starts, self.starts, {}, np.ones(len(self), np.int64))

    def as_bytes(self) -> bytes:
        """Equal examples have equal bytes, on any machine."""
        sizes = [len(self.tokens), len(self.starts), len(self.answers)]
        return np.concatenate((sizes, self.tokens, self.starts, self.answers)).astype("<u2").tobytes()


Keyed = tuple[Example, tuple[int | str, ...]]  # with what its random labels derive from


def from_bytes(data: bytes) -> list[Example]:
    """Read examples whose bytes were joined."""
    numbers, examples = np.frombuffer(data, "<u2").astype(np.int64), []
    while len(numbers):
        _, tokens, starts, answers, numbers = np.split(numbers, np.cumsum([3, *numbers[:3]]))
        examples.append(Example(tokens, starts, answers))
    return examples


def as_arrays(
    examples: Sequence[Keyed], feed: Feed, length: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tokens, coordinates and targets of some examples.

    They are padded at their end, to `length` or else to the longest. A target is the next token, if that is an answer.
    """
    shape = len(examples), length or max(len(example) for example, _ in examples)
    tokens, targets, coords = np.zeros(shape, np.int64), np.full(shape, IGNORED), []
    for row, (example, key) in enumerate(examples):
        tokens[row, : len(example)] = example.tokens
        targets[row, example.answers - 1] = example.tokens[example.answers]
        coords.append(feed(example.stream, 0, len(example), key).take(np.arange(shape[1]), axis=0, mode="clip"))
    return tokens, np.stack(coords), targets


def draw(name: str, function: TaskFunction, rng: np.random.Generator, size: int) -> Example:
    """Call a task's function, and refuse a malformed example."""
    try:
        drawn = function(rng, size)
    except Exception as error:  # a user's code may fail in any way
        raise HropeError(f"task={name} failed at size {size} ({type(error).__name__}: {error}).") from error
    try:
        return _checked(drawn)
    except ValueError as fault:
        raise HropeError(
            f"task={name} gave a malformed example at size {size}: {fault}. It returned {drawn!r:.200}"
        ) from None


def _checked(drawn: Drawn) -> Example:
    try:
        paragraphs, positions = drawn
        paragraphs, positions = list(map(list, paragraphs)), list(positions)
    except (TypeError, ValueError):
        raise ValueError("it must be a list of lists of token ids, and a list of the answers' positions") from None
    if not paragraphs or not all(paragraphs):
        raise ValueError("it needs a paragraph, and every paragraph needs a token")
    if not positions:
        raise ValueError("it has no answers, so nothing would be scored")
    tokens, answers = _integers(list(chain(*paragraphs)), "token ids"), sorted(_integers(positions, "answers"))
    if len(tokens) > LONGEST:
        raise ValueError(f"it has {len(tokens):,} tokens, and may have {LONGEST:,}")
    if min(tokens) < 0 or max(tokens) >= VOCAB_SIZE:
        outside = min(tokens) if min(tokens) < 0 else max(tokens)
        raise ValueError(f"the token id {outside} is out of range; ids run from 0 to {VOCAB_SIZE - 1}")
    if answers[0] < 1 or answers[-1] >= len(tokens):
        raise ValueError(
            f"the answer position {answers[0] if answers[0] < 1 else answers[-1]} is outside 1 to {len(tokens) - 1}. "
            "Positions count from 0 through all paragraphs, and nothing precedes the first token to predict it from"
        )
    if len(set(answers)) < len(answers):
        raise ValueError("it lists an answer position twice")
    return Example(np.array(tokens), np.array([0, *accumulate(map(len, paragraphs[:-1]))]), np.array(answers))


def _integers(values: list[int], what: str) -> list[int]:
    for kind in set(map(type, values)):
        if kind is bool or not issubclass(kind, int | np.integer):
            raise ValueError(f"its {what} must be integers, not {kind.__name__}")
    return list(map(int, values))
