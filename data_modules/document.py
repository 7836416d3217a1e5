"""Documents before and after segmentation, and the notes taken while reading them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from data_modules.settings import Layout


@dataclass
class RawDocument:
    """Text as a source found it. `id` says where: a file, and a row if it has rows."""

    text: str
    layout: Layout
    id: str
    split: str | None = None

    @property
    def size(self) -> int:
        return len(self.text)


@dataclass
class Paragraph:
    """Sentences that carry their own whitespace, so that joining them gives the text.

    An `unsplit` paragraph is prose that still waits for the sentence splitter. `labels` gives
    further coordinates: per axis, one value for the paragraph or one for each sentence.
    """

    sentences: list[str]
    kind: Literal["unsplit", "heading", "final"] = "final"
    labels: dict[str, list[int]] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(self.sentences)

    def sentence_labels(self, axis: str) -> list[int]:
        values = self.labels.get(axis, [0])
        return values if len(values) == len(self.sentences) else values * len(self.sentences)


@dataclass
class Document:
    """`source` is shared by the pieces of one long file and by exact duplicates."""

    paragraphs: list[Paragraph]
    layout: Layout
    id: str
    source: str
    split: str | None = None

    @property
    def text(self) -> str:
        return "".join(paragraph.text for paragraph in self.paragraphs)

    @property
    def size(self) -> int:
        return sum(len(sentence) for paragraph in self.paragraphs for sentence in paragraph.sentences)

    @property
    def axes(self) -> list[str]:
        return sorted({axis for paragraph in self.paragraphs for axis in paragraph.labels})


@dataclass
class Notes:
    """What was chosen, skipped or doubted on the way to a store. The summary prints all of it."""

    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def count(self, what: str, n: int = 1) -> None:
        if n:
            self.counts[what] += n

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
