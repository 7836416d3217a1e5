"""Append encoded documents to the files of one split."""

import json
import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from data_modules.store import DOCUMENTS_FILE, DTYPES, LABEL_DTYPE, SplitCounts
from data_modules.store.checksums import ContentHash
from data_modules.store.stream import TokenStream


class SplitWriter(ExitStack):
    """Writes one split, and gathers its counts, its lengths per axis and a hash of its content."""

    def __init__(self, folder: Path, axes: list[str], end_of_text: int) -> None:
        super().__init__()
        folder.mkdir()
        self._axes, self._end_of_text = axes, end_of_text
        self._dtypes = DTYPES | {f"label_{axis}": LABEL_DTYPE for axis in axes}
        self._files = {key: self.enter_context((folder / f"{key}.bin").open("wb")) for key in self._dtypes}
        self._documents = self.enter_context((folder / DOCUMENTS_FILE).open("wb"))
        self.hash = ContentHash()
        self.counts = SplitCounts()
        self.lengths: dict[str, Counter[int]] = defaultdict(Counter)

    def add(self, document: TokenStream, name: str, source: str) -> None:
        offset, length = self.counts.tokens, len(document) + 1
        sentences = document.sentence_starts
        labels = {axis: document.labels.get(axis, np.zeros_like(sentences)) for axis in self._axes}
        arrays = {
            "tokens": np.append(document.tokens, self._end_of_text),
            "sizes": np.append(document.sizes, 0),
            "document_starts": np.array([offset]),
            "paragraph_starts": document.paragraph_starts + offset,
            "sentence_starts": sentences + offset,
        } | {f"label_{axis}": values for axis, values in labels.items()}
        arrays = {key: values.astype(self._dtypes[key]) for key, values in arrays.items()}
        for key, values in arrays.items():
            self._files[key].write(values.data)
        self._documents.write(json.dumps({"id": name, "source": source}).encode() + b"\n")
        self.hash.add(arrays.values(), source)

        starts = {"paragraph": document.paragraph_starts, "sentence": sentences}
        for axis, values in labels.items():
            starts[axis] = sentences[np.append(True, np.diff(values) != 0)]
        for axis, values in starts.items():
            self.lengths[axis].update(np.diff(values, append=length).tolist())
        self.counts.documents += 1
        self.counts.paragraphs += len(document.paragraph_starts)
        self.counts.sentences += len(sentences)
        self.counts.tokens += length
        self.counts.bytes += int(document.sizes.sum())

    def sync(self) -> None:
        for file in (*self._files.values(), self._documents):
            file.flush()
            os.fsync(file.fileno())
