"""The on-disk corpus store: its format, and reading it."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from data_modules.settings import BUILT_IN_AXES, SPLITS, TOKEN_COLUMN, CorpusSettings, Layout
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError, refuse_if_newer, unknown_choice
from hrope.core.files import atomic_write

FORMAT_VERSION = 2
INFO_FILE = "store.json"
DOCUMENTS_FILE = "documents.jsonl"
DTYPES = {
    "tokens": "<i4",
    "sizes": "<u2",
    "document_starts": "<i8",
    "paragraph_starts": "<i8",
    "sentence_starts": "<i8",
}
LABEL_DTYPE = "<i4"


class DamagedStore(HropeError):
    """A file of a store is missing or incomplete."""


def _damaged(folder: Path, cause: str) -> DamagedStore:
    return DamagedStore(
        f"The corpus store {folder} is damaged: {cause}. Copy or prepare it again. If it lies in a run's folder, "
        "that run's training command restores it."
    )


class SplitCounts(BaseModel):
    documents: int = 0
    paragraphs: int = 0
    sentences: int = 0
    tokens: int = 0  # with each document's end-of-text token
    bytes: int = 0


class StoreInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    settings: CorpusSettings
    layout: Layout  # the commonest, which `encode` applies to new text
    vocab_size: int
    axes: list[str]  # beyond paragraph, sentence and token
    splits: dict[str, SplitCounts]
    lengths: dict[str, dict[int, int]]  # per axis, how often each length in tokens occurs in training
    notes: dict[str, int]
    warnings: list[str]

    @property
    def segment_axes(self) -> list[str]:
        """The axes that divide this corpus into segments: all but `token`."""
        return [*BUILT_IN_AXES[:TOKEN_COLUMN], *self.axes]


@dataclass(frozen=True)
class Split:
    """A split's documents, packed end to end with an end-of-text token after each."""

    stream: TokenStream
    folder: Path

    def __len__(self) -> int:
        return len(self.stream.document_starts)

    def extent(self, index: int) -> tuple[int, int]:
        """Where a document starts and stops, without its end-of-text token."""
        starts = self.stream.document_starts
        return int(starts[index]), (int(starts[index + 1]) if index + 1 < len(self) else len(self.stream)) - 1

    def document(self, index: int, max_tokens: int | None = None) -> TokenStream:
        start, stop = self.extent(index)
        return self.stream.span(start, stop if max_tokens is None else min(stop, start + max_tokens))

    @cached_property
    def origins(self) -> list[dict[str, str]]:
        """Each document's `id` and `source`."""
        try:
            origins = [json.loads(line) for line in (self.folder / DOCUMENTS_FILE).read_bytes().splitlines()]
        except (OSError, ValueError):
            origins = []
        if len(origins) != len(self):
            raise _damaged(self.folder.parent, f"{self.folder.name}/{DOCUMENTS_FILE} is missing or incomplete")
        return origins


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            data = json.loads((folder / INFO_FILE).read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise HropeError(f"The corpus store {folder} was written by a newer hrope. Upgrade hrope.")
            self.info = StoreInfo.model_validate(data)
        except FileNotFoundError:
            raise HropeError(
                f"{folder} is no corpus store: it has no {INFO_FILE}. hrope-prepare builds one and prints its path."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            refuse_if_newer(folder / INFO_FILE, error)
            raise _damaged(self.folder, f"{INFO_FILE} is unreadable") from error
        self.encoder = Encoder(folder, self.info.settings.headings, self.info.settings.separators)
        self.split = cache(self._open_split)

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        """Another process maps the files itself."""
        return Store, (self.folder,)

    def has(self, split: str) -> bool:
        return self.info.splits[split].documents > 0

    def checked(self, splits: tuple[str, ...] = SPLITS) -> "Store":
        """This store, once all its files have proved to be complete."""
        for split in (self.split(name) for name in splits if self.has(name)):
            with suppress(OSError), (split.folder / DOCUMENTS_FILE).open("rb") as lines:  # too many to parse
                if sum(line.endswith(b"\n") for line in lines) == len(split):
                    continue
            raise _damaged(self.folder, f"{split.folder.name}/{DOCUMENTS_FILE} is missing or incomplete")
        try:
            self.encoder.load()
        except Exception as error:  # tokenizers raises plain Exception
            raise _damaged(self.folder, f"{TOKENIZER_FILE} or {PUNKT_FILE} is unreadable") from error
        return self

    def _open_split(self, name: str) -> Split:
        if name not in SPLITS:
            raise unknown_choice("split", name, SPLITS)
        counts = self.info.splits[name]
        if not self.has(name):
            raise HropeError(
                f"The corpus '{self.info.settings.name}' has no {name} documents. It needs files for that "
                "split, or enough text to hold some out; hrope-prepare shows what was read."
            )
        lengths = {
            "tokens": counts.tokens,
            "sizes": counts.tokens,
            "document_starts": counts.documents,
            "paragraph_starts": counts.paragraphs,
            "sentence_starts": counts.sentences,
        }
        arrays = {key: self._map(f"{name}/{key}.bin", DTYPES[key], lengths[key]) for key in DTYPES}
        labels = {axis: self._map(f"{name}/label_{axis}.bin", LABEL_DTYPE, counts.sentences) for axis in self.info.axes}
        return Split(TokenStream(labels=labels, **arrays), self.folder / name)

    def copy_held_out(self, target: Path) -> None:
        """Copy all but the training split: what a run needs to encode text and to be evaluated.

        A whole copy is left as it is, so that a run keeps the sentence splitter that it began with.
        """
        if is_whole(target, SPLITS[1:]):
            return
        held_out = [file for name in SPLITS[1:] for file in (self.folder / name).iterdir()]
        for file in (*held_out, *(self.folder / name for name in (TOKENIZER_FILE, PUNKT_FILE, INFO_FILE))):
            with file.open("rb") as original, atomic_write(target / file.relative_to(self.folder)) as copy:
                shutil.copyfileobj(original, copy)

    def _map(self, name: str, dtype: str, length: int) -> np.ndarray:
        path = self.folder / name
        if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
            raise _damaged(self.folder, f"{name} is missing or has the wrong size")
        return np.asarray(np.memmap(path, dtype=dtype, mode="r"))


def is_whole(folder: Path, splits: tuple[str, ...] = SPLITS) -> bool:
    try:
        return (folder / INFO_FILE).is_file() and bool(Store(folder).checked(splits))
    except DamagedStore:
        return False
