"""Tokens with structure, and the true coordinates that follow from it."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from data_modules.settings import DOCUMENT, Indexing


@dataclass(frozen=True)
class TokenStream:
    """One or more documents end to end.

    The `*_starts` are sorted token offsets; a document's start is also a paragraph's and a
    sentence's. `labels` holds a value per sentence for each further axis, and `sizes` the bytes
    of text in each token.
    """

    tokens: np.ndarray
    document_starts: np.ndarray
    paragraph_starts: np.ndarray
    sentence_starts: np.ndarray
    labels: dict[str, np.ndarray]
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def coordinates(self, start: int, stop: int, indexing: Indexing) -> dict[str, np.ndarray]:
        """The true coordinates of tokens `start` to `stop`, as their documents count them.

        Where the span runs into another document, the paragraph index and the further axes go on
        counting, so that two documents never share a paragraph. The controls' labels do the same.
        """
        # All but the token index is the same throughout a sentence, so we work with one value for each sentence.
        first, last = self.sentence_starts.searchsorted([start, stop - 1], side="right") - 1
        sentence = np.arange(first, last + 1)
        begins = self.sentence_starts[sentence]
        document = self.document_starts.searchsorted(begins, side="right") - 1
        paragraph = self.paragraph_starts.searchsorted(begins, side="right") - 1
        document_start = self.document_starts[document]
        # Nested indices restart: the sentence index in each paragraph, and the token index in each sentence.
        sentences_from = self.paragraph_starts[paragraph] if indexing == "nested" else document_start
        tokens_from = begins if indexing == "nested" else document_start
        coordinates = {
            "paragraph": paragraph - self.paragraph_starts.searchsorted(document_start[0]),
            "sentence": sentence - self.sentence_starts.searchsorted(sentences_from),
            "token": tokens_from,
            DOCUMENT: document - document[0],
        }
        for axis, values in self.labels.items():
            label = values[sentence].astype(np.int64)
            steps = np.where(np.diff(document) > 0, 1, np.diff(label))
            coordinates[axis] = np.cumsum(np.append(label[0], steps))
        position = np.arange(start, stop)
        sentence_of = begins.searchsorted(position, side="right") - 1
        coordinates = {axis: values[sentence_of] for axis, values in coordinates.items()}
        coordinates["token"] = position - coordinates["token"]
        return coordinates

    def span(self, start: int, stop: int) -> "TokenStream":
        """A copy of the tokens from a paragraph's start to `stop`, as a document of its own."""
        paragraphs = slice(*self.paragraph_starts.searchsorted([start, stop]))
        sentences = slice(*self.sentence_starts.searchsorted([start, stop]))
        return TokenStream(
            np.array(self.tokens[start:stop]),
            np.zeros(1, np.int64),
            self.paragraph_starts[paragraphs] - start,
            self.sentence_starts[sentences] - start,
            {axis: np.array(values[sentences]) for axis, values in self.labels.items()},
            np.array(self.sizes[start:stop]),
        )

    def paragraphs(self) -> list["TokenStream"]:
        return [self.span(start, stop) for start, stop in pairwise([*self.paragraph_starts, len(self)])]


def join_paragraphs(parts: list[TokenStream]) -> TokenStream:
    """One document from paragraphs in the given order."""
    offsets = np.cumsum([0] + [len(part) for part in parts[:-1]])
    return TokenStream(
        np.concatenate([part.tokens for part in parts]),
        np.zeros(1, np.int64),
        np.concatenate([part.paragraph_starts + at for part, at in zip(parts, offsets, strict=True)]),
        np.concatenate([part.sentence_starts + at for part, at in zip(parts, offsets, strict=True)]),
        {axis: np.concatenate([part.labels[axis] for part in parts]) for axis in parts[0].labels},
        np.concatenate([part.sizes for part in parts]),
    )
