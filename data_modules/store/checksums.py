"""The hashes of a store, which notice damage that leaves the files at their sizes."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.store.stream import TokenStream
from hrope.core.files import file_digest
from hrope.core.seeds import digest


def with_checksum(data: dict[str, Any]) -> dict[str, Any]:
    """JSON data with the key "checksum", which holds a hash of all its other keys and values."""
    content = {key: value for key, value in data.items() if key != "checksum"}
    return content | {"checksum": digest(content)}


def is_intact(data: object) -> bool:
    return isinstance(data, dict) and data == with_checksum(data)


class ContentHash:
    """The hash of a split, taken document by document."""

    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()
        self._sources: dict[str, int] = {}

    def add_document(self, arrays: Iterable[np.ndarray], source: str) -> None:
        for array in arrays:
            self.sha256.update(array.data)
        # Which documents share a source matters to the statistics; what the files are called does not.
        self.sha256.update(str(self._sources.setdefault(source, len(self._sources))).encode())

    def add_split(self, stream: TokenStream, origins: list[dict[str, str]]) -> None:
        """Add the documents of a stored split, by cutting each of its arrays at the documents' edges."""
        edges = np.append(stream.document_starts, len(stream))
        columns = [(stream.tokens, edges), (stream.sizes, edges)]
        for starts in (stream.document_starts, stream.paragraph_starts, stream.sentence_starts):
            columns.append((starts, starts.searchsorted(edges)))
        columns += [(labels, stream.sentence_starts.searchsorted(edges)) for labels in stream.labels.values()]
        for index, origin in enumerate(origins):
            self.add_document((array[cuts[index] : cuts[index + 1]] for array, cuts in columns), origin["source"])


def fingerprint_of(tokenizer_file: Path, splits: Iterable[ContentHash]) -> str:
    """A store's fingerprint, which is part of the identity of every run on that store."""
    return digest([file_digest(tokenizer_file), *(split.sha256.hexdigest() for split in splits)])[:16]


def is_consistent(stream: TokenStream, text_bytes: int, vocabulary: dict[str, int], spells_bytes: bool) -> bool:
    """Whether a split's arrays agree with each other. Without a checksum, that is all that can be known of them.

    With `spells_bytes`, the vocabulary spells each token with one character for each byte of its text.
    """
    levels = stream.document_starts, stream.paragraph_starts, stream.sentence_starts
    ends = np.append(stream.document_starts[1:], len(stream)) - 1
    token_bytes = np.bincount(list(vocabulary.values()), list(map(len, vocabulary)))
    return bool(
        all(starts[0] == 0 and (np.diff(starts, append=len(stream)) > 0).all() for starts in levels)
        and all(np.isin(coarse, fine).all() for coarse, fine in pairwise(levels))
        and 0 <= stream.tokens.min() <= stream.tokens.max() < len(token_bytes)
        and (stream.tokens[ends] == stream.tokens[-1]).all()
        and stream.sizes.sum() == text_bytes
        and (not spells_bytes or token_bytes[np.delete(stream.tokens, ends)].sum() == text_bytes)
    )
