"""Notice damage that leaves a store's files at their sizes."""

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.store.stream import TokenStream
from hrope.core.files import file_digest
from hrope.core.seeds import digest

_STAMP_FILE = ".verified"
_STAMPED_BYTES = 2**26  # less is hashed in a moment
_TRUSTED_SECONDS = 3600
_CLOCK_SECONDS = 2  # a file that changes twice within this time may keep its timestamps
_verified: set[str] = set()


def with_checksum(data: dict[str, Any]) -> dict[str, Any]:
    """Add to JSON data a checksum of the rest of it."""
    content = {key: value for key, value in data.items() if key != "checksum"}
    return content | {"checksum": digest(content)}


def is_intact(data: object) -> bool:
    return isinstance(data, dict) and data == with_checksum(data)


def file_checksums(folder: Path) -> dict[str, str]:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file_digest(file) for file in files}


def verify_once(folder: Path, names: Sequence[str], verify: Callable[[], None]) -> None:
    """Call `verify`, unless these files have passed it within this hour and nothing has written to them since.

    A large store keeps that knowledge in its folder, for the other jobs of a sweep and the other ranks of a job.
    """
    now, stats, stamp = time.time(), [(folder / name).stat() for name in names], folder / _STAMP_FILE
    states = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    key = digest([now // _TRUSTED_SECONDS, str(folder.resolve()), names, states])
    with suppress(OSError):
        if key in _verified or stamp.read_bytes() == key.encode():
            return
    verify()
    if all(stat.st_ctime < now - _CLOCK_SECONDS for stat in stats):
        _verified.add(key)
        if sum(stat.st_size for stat in stats) >= _STAMPED_BYTES:
            with suppress(OSError):  # the store may be read-only
                stamp.write_text(key)


class ContentHash:
    """The hash of a split, document by document. A store's fingerprint is made of these and of its tokenizer."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._sources: dict[str, int] = {}

    def add(self, arrays: Iterable[np.ndarray], source: str) -> None:
        for array in arrays:
            self._hash.update(array.data)
        # Which documents share a source matters to the statistics; what the files are called does not.
        self._hash.update(str(self._sources.setdefault(source, len(self._sources))).encode())

    @classmethod
    def of(cls, stream: TokenStream, origins: Iterable[Mapping[str, str]]) -> "ContentHash":
        """The hash of a split that has been written."""
        content, edges = cls(), np.append(stream.document_starts, len(stream))
        paragraphs, sentences = stream.paragraph_starts.searchsorted(edges), stream.sentence_starts.searchsorted(edges)
        columns = [
            (stream.tokens, edges),
            (stream.sizes, edges),
            (stream.document_starts, np.arange(len(edges))),
            (stream.paragraph_starts, paragraphs),
            (stream.sentence_starts, sentences),
            *((labels, sentences) for labels in stream.labels.values()),
        ]
        for index, origin in enumerate(origins):
            content.add((array[cuts[index] : cuts[index + 1]] for array, cuts in columns), origin["source"])
        return content

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def fingerprint_of(tokenizer_file: Path, splits: Iterable[ContentHash]) -> str:
    return digest([file_digest(tokenizer_file), *(split.hexdigest() for split in splits)])[:16]


def is_consistent(stream: TokenStream, text_bytes: int, vocab_size: int, token_bytes: np.ndarray | None) -> bool:
    """Whether a split's arrays agree with each other. Without a checksum, that is all that can be known of them.

    `token_bytes` has the length of each token of a tokenizer that loses no text.
    """
    documents, paragraphs, sentences = stream.document_starts, stream.paragraph_starts, stream.sentence_starts
    ends = np.append(documents[1:], len(stream)) - 1
    return bool(
        all(s[0] == 0 and (np.diff(s, append=len(stream)) > 0).all() for s in (documents, paragraphs, sentences))
        and np.isin(documents, paragraphs).all()
        and np.isin(paragraphs, sentences).all()
        and 0 <= stream.tokens.min() <= stream.tokens.max() < vocab_size
        and (stream.tokens[ends] == stream.tokens[-1]).all()
        and stream.sizes.sum() == text_bytes
        and (token_bytes is None or token_bytes[np.delete(stream.tokens, ends)].sum() == text_bytes)
    )
