"""Documents are kept on disk while a store is built, so that memory does not grow with the corpus."""

import hashlib
import os
import pickle
from dataclasses import dataclass
from typing import IO

from data_modules.segment.document import Document


@dataclass(slots=True)
class Entry:
    """What splitting needs to know of a document. `source_digest` is of the text it was cut from."""

    offset: int
    size: int
    digest: bytes
    source_digest: bytes
    source: str
    split: str | None


class Spool:
    """A temporary file of documents, each of which is read back by its `Entry`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, document: Document, source_digest: bytes | None = None) -> Entry:
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(document, self._file)
        text = document.text
        digest = hashlib.sha256(text.encode()).digest()[:16]
        return Entry(offset, len(text), digest, source_digest or digest, document.source, document.split)

    def get(self, entry: Entry) -> Document:
        self._file.seek(entry.offset)
        document: Document = pickle.load(self._file)
        document.split, document.source = entry.split, entry.source
        return document
