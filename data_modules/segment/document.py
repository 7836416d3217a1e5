"""Documents before and after segmentation, and what the settings do to their headings and separators."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from data_modules.settings import CODE_LAYOUTS, Layout

# The rules that cut new corpora. A store names its own, so that a run encodes text the way it was trained.
# Under rules 3, a token's coordinates never depend on later tokens. Rules 1 and 2 are in `earlier.py`.
RULES = 3

Kind = Literal["unsplit", "heading", "final"]


@dataclass
class RawDocument:
    """Text as a source found it. `id` names its file, and its row if the file has rows.

    The `layout` is None only while a reader has yet to detect it.
    """

    text: str
    layout: Layout | None
    id: str
    split: str | None = None


@dataclass
class Paragraph:
    """Sentences that carry their own whitespace, so that joining them gives the text.

    An `unsplit` paragraph is prose that still waits for the sentence splitter. `labels` gives
    further coordinates: per axis, one value for the paragraph or one for each sentence.
    """

    sentences: list[str]
    kind: Kind = "final"
    labels: dict[str, list[int]] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(self.sentences)

    def sentence_labels(self, axis: str) -> list[int]:
        """The label of each sentence on an axis. A paragraph without labels has 0."""
        values = self.labels.get(axis, [0])
        return values if len(values) == len(self.sentences) else values * len(self.sentences)


@dataclass
class Document:
    """A document in paragraphs. The pieces of one long file share their `source`, and so do exact duplicates."""

    paragraphs: list[Paragraph]
    layout: Layout
    id: str
    source: str
    split: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.sentences)

    @property
    def sentences(self) -> list[str]:
        return [sentence for paragraph in self.paragraphs for sentence in paragraph.sentences]

    @property
    def axes(self) -> list[str]:
        return sorted({axis for paragraph in self.paragraphs for axis in paragraph.labels})


@dataclass
class Notes:
    """What was chosen, skipped or doubted on the way to a store. The summary prints all of it."""

    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "; ".join(f"{count:,} {what}" for what, count in self.counts.items()) or "nothing was found"

    def count(self, what: str, n: int = 1) -> None:
        if n:
            self.counts[what] += n

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


def arrange_headings(document: Document, policy: str) -> Document:
    """Apply `corpus.headings`: keep each heading as a paragraph, drop it, or attach it to the next paragraph."""
    if policy == "paragraph":
        return document
    if policy == "drop":
        return replace(document, paragraphs=[p for p in document.paragraphs if p.kind != "heading"])
    groups: list[list[Paragraph]] = []
    for paragraph in document.paragraphs:
        if not groups or groups[-1][-1].kind != "heading":
            groups.append([])
        groups[-1].append(paragraph)
    return replace(document, paragraphs=[_join(group) for group in groups])


def _join(group: list[Paragraph]) -> Paragraph:
    """One paragraph with the sentences and labels of several."""
    labels = {axis: [v for p in group for v in p.sentence_labels(axis)] for axis in group[-1].labels}
    return Paragraph([sentence for p in group for sentence in p.sentences], labels=labels)


def arrange_separators(document: Document, policy: str) -> Document:
    """Apply `corpus.separators`. With `drop`, a paragraph ends in a space, or for code in one newline."""
    if policy == "keep":
        return document
    ending = "\n" if document.layout in CODE_LAYOUTS else " "
    paragraphs = [
        replace(p, sentences=[s.rstrip() + ending if s.endswith("\n") else s for s in p.sentences])
        for p in document.paragraphs
    ]
    return replace(document, paragraphs=paragraphs)
