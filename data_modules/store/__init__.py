"""The on-disk corpus store: its format, and reading it."""

import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from data_modules.settings import BUILT_IN_AXES, SPLITS, TOKEN_COLUMN, CorpusSettings, Layout
from data_modules.store.checksums import ContentHash, fingerprint_of, is_consistent, is_intact, verify_once
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.shingles import SKETCH_FILE
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError, refuse_if_newer, unknown_choice
from hrope.core.files import atomic_write, file_digest

FORMAT_VERSION = 3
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
    """A file of a store is missing, incomplete or changed."""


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
    repeats: dict[str, int] = {}  # per held-out split, how many documents were left out for repeating training text
    checksums: dict[str, str] = {}  # the SHA-256 of every other file; formats 1 and 2 have none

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
        return list(self.read_origins())

    def read_origins(self) -> Iterator[dict[str, str]]:
        try:
            with (self.folder / DOCUMENTS_FILE).open("rb") as lines:
                for _, origin in zip(range(len(self)), map(json.loads, lines), strict=True):
                    yield {"id": origin["id"], "source": origin["source"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"{self.folder.name}/{DOCUMENTS_FILE} is missing or incomplete"
            raise _damaged(self.folder.parent, cause) from error


class Store:
    """A store's folder. `left_out` names held-out documents that must not be measured, as in "test/17"."""

    def __init__(self, folder: Path, left_out: frozenset[str] = frozenset()) -> None:
        self.folder, self.left_out = folder, left_out
        try:
            data = json.loads((folder / INFO_FILE).read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise HropeError(f"The corpus store {folder} was written by a newer hrope. Upgrade hrope.")
            self.info = StoreInfo.model_validate(data)
            self.info.splits = {name: self.info.splits[name] for name in SPLITS}
        except FileNotFoundError:
            raise HropeError(
                f"{folder} is no corpus store: it has no {INFO_FILE}. hrope-prepare builds one and prints its path."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            refuse_if_newer(folder / INFO_FILE, error)
            raise _damaged(self.folder, f"{INFO_FILE} is unreadable") from error
        self.encoder = Encoder(folder, self.info.settings.headings, self.info.settings.separators)
        self.split = cache(self._open_split)

    def __reduce__(self) -> tuple[type["Store"], tuple[Path, frozenset[str]]]:
        """Another process maps the files itself."""
        return Store, (self.folder, self.left_out)

    def without(self, documents: Iterable[str]) -> "Store":
        """This store with these held-out documents left out, and no others."""
        left_out = frozenset(documents)
        return self if left_out == self.left_out else Store(self.folder, left_out)

    def has(self, split: str) -> bool:
        return self.info.splits[split].documents > 0

    @property
    def has_sketch(self) -> bool:
        """Whether it has a sketch of its training text. If so, its held-out documents were compared with that text."""
        return SKETCH_FILE in self.info.checksums

    def checked(self, splits: tuple[str, ...] = SPLITS) -> "Store":
        """This store, once the files of these splits and those that they share have proved to be undamaged."""
        try:
            if self.info.format_version < 3 and not self.info.checksums:
                verify = self._verify_content
            elif is_intact(json.loads((self.folder / INFO_FILE).read_bytes())):
                verify = self._verify_checksums
            else:
                raise _damaged(self.folder, f"{INFO_FILE} does not match its checksum")
            verify_once(self.folder, [*self._files(splits), INFO_FILE], partial(verify, splits))
        except OSError as error:
            raise _damaged(self.folder, f"{error.filename} cannot be read ({error.strerror})") from error
        return self

    def check_against(self, places: Iterable[Path]) -> None:
        """Refuse a run's copy without checksums if it differs from the whole store, should that lie at one of these."""
        for place in () if self.info.checksums else places:
            if (names := self._differences(place)) and is_whole(place, fingerprint=self.info.fingerprint):
                raise _damaged(self.folder, f"{names[0]} differs from that in {place}")

    def _differences(self, other: Path) -> list[str]:
        """The held-out files that the fingerprint decides, and that are missing or different in another folder."""
        names = [name for name in self._files(SPLITS[1:]) if name.endswith(".bin") or name == TOKENIZER_FILE]
        present = [name for name in names if (other / name).is_file()]
        same = {name for name in present if file_digest(other / name) == file_digest(self.folder / name)}
        return [name for name in names if name not in same]

    def _files(self, splits: tuple[str, ...]) -> list[str]:
        """The names of the files of these splits and of those that they share, except store.json."""
        arrays = [*DTYPES, *(f"label_{axis}" for axis in self.info.axes)]
        own = [DOCUMENTS_FILE, *(f"{array}.bin" for array in arrays)]
        shared = [TOKENIZER_FILE, PUNKT_FILE, *[SKETCH_FILE] * self.has_sketch]
        return [*(f"{split}/{name}" for split in splits if self.has(split) for name in own), *shared]

    def _verify_checksums(self, splits: tuple[str, ...]) -> None:
        for name in self._files(splits):
            if file_digest(self.folder / name) != self.info.checksums[name]:
                raise _damaged(self.folder, f"{name} does not match its checksum")

    def _verify_content(self, splits: tuple[str, ...]) -> None:
        """Formats 1 and 2 have no checksums, so compare their files with each other and with the fingerprint.

        The fingerprint takes all three splits, which a run's copy does not have.
        """
        info, opened = self.info, {name: self.split(name) for name in splits if self.has(name)}
        try:
            self.encoder.load()
        except Exception as error:  # tokenizers raises plain Exception
            raise _damaged(self.folder, f"{TOKENIZER_FILE} or {PUNKT_FILE} is unreadable") from error
        vocabulary, token_bytes = self.encoder.tokenizer.get_vocab(), None
        tokens = next((info.splits[name].tokens for name in SPLITS if self.has(name)), 0)
        covered = {sum(length * count for length, count in counts.items()) for counts in info.lengths.values()}
        if covered != {tokens} or info.vocab_size != max(vocabulary.values()) + 1:
            raise _damaged(self.folder, f"{INFO_FILE} does not agree with the other files")
        if info.settings.tokenizer in ("bpe", "gpt2"):  # these spell a token with one character for each byte
            token_bytes = np.bincount(list(vocabulary.values()), list(map(len, vocabulary)))
        for name in opened.keys() - {"train"}:
            if not is_consistent(opened[name].stream, info.splits[name].bytes, info.vocab_size, token_bytes):
                raise _damaged(self.folder, f"the files in {name}/ do not agree with each other")
        hashes = {name: ContentHash.of(split.stream, split.read_origins()) for name, split in opened.items()}
        found = fingerprint_of(self.folder / TOKENIZER_FILE, (hashes.get(name, ContentHash()) for name in SPLITS))
        if splits == SPLITS and found != info.fingerprint:
            raise _damaged(self.folder, "its content does not match its fingerprint")

    def _open_split(self, name: str) -> Split:
        if name not in SPLITS:
            raise unknown_choice("split", name, SPLITS)
        counts = self.info.splits[name]
        if not self.has(name) and name in self.info.repeats:
            raise nothing_held_out(self, name)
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

        A copy keeps its other files where mending its tokens is enough, so that a run keeps the sentence splitter
        that it began with.
        """
        if (target / INFO_FILE).exists():
            for name in self._differences(target):
                self._copy(name, target)
        if not is_whole(target, SPLITS[1:], self.info.fingerprint):
            for name in (*self._files(SPLITS[1:]), INFO_FILE):
                self._copy(name, target)

    def _copy(self, name: str, target: Path) -> None:
        with (self.folder / name).open("rb") as original, atomic_write(target / name) as copy:
            shutil.copyfileobj(original, copy)

    def _map(self, name: str, dtype: str, length: int) -> np.ndarray:
        path = self.folder / name
        if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
            raise _damaged(self.folder, f"{name} is missing or has the wrong size")
        return np.asarray(np.memmap(path, dtype=dtype, mode="r"))


def is_whole(folder: Path, splits: tuple[str, ...] = SPLITS, fingerprint: str | None = None) -> bool:
    """Whether the folder holds an undamaged store, and one with that fingerprint if any is given."""
    try:
        store = Store(folder)
        return fingerprint in (None, store.info.fingerprint) and bool(store.checked(splits))
    except HropeError:
        return False


def nothing_held_out(store: Store, split: str) -> HropeError:
    return HropeError(
        f"Every {split} document of the corpus '{store.info.settings.name}' repeats training text, as a copy, an "
        "excerpt or a filled-in template, so none is held out. Give it text that the model is not trained on."
    )
