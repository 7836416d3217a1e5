"""The corpus store on disk: its format, opening it, and noticing damage."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from data_modules.settings import BUILT_IN_AXES, SPLITS, TOKEN_COLUMN, CorpusSettings, Layout
from data_modules.store.checksums import ContentHash, fingerprint_of, is_consistent, is_intact
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.shingles import SKETCH_FILE
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError, refuse_if_newer, unknown_choice
from hrope.core.files import atomic_write, file_digest, has_checksum

FORMAT_VERSION = 3
INFO_FILE = "store.json"
DOCUMENTS_FILE = "documents.jsonl"


def array_types(axes: list[str]) -> dict[str, str]:
    """The NumPy type of each array of a split, in the order of the fingerprint. An array lies in `<name>.bin`."""
    starts = dict.fromkeys(("document_starts", "paragraph_starts", "sentence_starts"), "<i8")
    return {"tokens": "<i4", "sizes": "<u2"} | starts | {f"label_{axis}": "<i4" for axis in axes}


class SplitCounts(BaseModel):
    documents: int = 0
    paragraphs: int = 0
    sentences: int = 0
    tokens: int = 0  # with each document's end-of-text token
    bytes: int = 0


class StoreInfo(BaseModel):
    """The content of store.json."""

    format_version: int = FORMAT_VERSION
    fingerprint: str  # a hash of the tokenizer and of the splits' arrays
    settings: CorpusSettings
    layout: Layout  # the commonest layout, which `encode` applies to new text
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
        next_start = starts[index + 1] if index + 1 < len(self) else len(self.stream)
        return int(starts[index]), int(next_start) - 1

    def document(self, index: int, max_tokens: int | None = None) -> TokenStream:
        start, stop = self.extent(index)
        return self.stream.span(start, stop if max_tokens is None else min(stop, start + max_tokens))

    @cached_property
    def origins(self) -> list[dict[str, str]]:
        """Each document's `id` and `source`."""
        try:
            with (self.folder / DOCUMENTS_FILE).open("rb") as lines:
                rows = zip(map(json.loads, lines), range(len(self)), strict=True)
                return [{"id": row["id"], "source": row["source"]} for row, _ in rows]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(
                self.folder.parent, f"{self.folder.name}/{DOCUMENTS_FILE} is missing or incomplete"
            ) from error


class Store:
    """A store's folder. `left_out` names held-out documents that must not be measured, as in "test/17"."""

    def __init__(self, folder: Path, left_out: frozenset[str] = frozenset()) -> None:
        self.folder = folder
        self.left_out = left_out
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
            raise _damaged(folder, f"{INFO_FILE} is unreadable") from error
        self.encoder = Encoder(folder, self.info.settings.headings, self.info.settings.separators)
        self._has_intact_info = is_intact(data)
        self._splits: dict[str, Split] = {}

    def __reduce__(self) -> tuple[type["Store"], tuple[Path, frozenset[str]]]:
        """Pickle only the path, so that another process maps the files itself."""
        return Store, (self.folder, self.left_out)

    def without(self, documents: Iterable[str]) -> "Store":
        """This store with these held-out documents left out, and no others."""
        left_out = frozenset(documents)
        return self if left_out == self.left_out else Store(self.folder, left_out)

    def has(self, split: str) -> bool:
        return self.info.splits[split].documents > 0

    @property
    def has_sketch(self) -> bool:
        """Whether the store has a sketch of its training text. If so, no held-out document repeats that text."""
        return SKETCH_FILE in self.info.checksums

    def split(self, name: str) -> Split:
        """The split, with its arrays mapped into memory."""
        if name in self._splits:
            return self._splits[name]
        if name not in SPLITS:
            raise unknown_choice("split", name, SPLITS)
        if not self.has(name):
            if name in self.info.repeats:
                raise nothing_held_out(self, name)
            raise HropeError(
                f"The corpus '{self.info.settings.name}' has no {name} documents. It needs files for that "
                "split, or enough text to hold some out; hrope-prepare shows what was read."
            )

        def mapped(array: str, length: int) -> np.ndarray:
            path = self.folder / name / f"{array}.bin"
            dtype = np.dtype(array_types(self.info.axes)[array])
            if not path.is_file() or path.stat().st_size != length * dtype.itemsize:
                raise _damaged(self.folder, f"{name}/{array}.bin is missing or has the wrong size")
            return np.asarray(np.memmap(path, dtype, "r"))

        counts = self.info.splits[name]
        stream = TokenStream(
            mapped("tokens", counts.tokens),
            mapped("document_starts", counts.documents),
            mapped("paragraph_starts", counts.paragraphs),
            mapped("sentence_starts", counts.sentences),
            {axis: mapped(f"label_{axis}", counts.sentences) for axis in self.info.axes},
            mapped("sizes", counts.tokens),
        )
        return self._splits.setdefault(name, Split(stream, self.folder / name))

    def _files(self, splits: tuple[str, ...]) -> list[str]:
        """The paths of the files of these splits and of the files that all splits share, except store.json."""
        in_split = [DOCUMENTS_FILE, *(f"{array}.bin" for array in array_types(self.info.axes))]
        files = [f"{split}/{name}" for split in splits if self.has(split) for name in in_split]
        files += [TOKENIZER_FILE, PUNKT_FILE]
        return [*files, SKETCH_FILE] if self.has_sketch else files

    def checked(self, splits: tuple[str, ...] = SPLITS) -> "Store":
        """Return this store if the files that these splits need are undamaged, and raise a HropeError otherwise."""
        if self.info.format_version < 3 and not self.info.checksums:
            verify = self._verify_content
        elif self._has_intact_info:
            verify = self._verify_checksums
        else:
            raise _damaged(self.folder, f"{INFO_FILE} does not match its checksum")
        try:
            verify(splits)
        except OSError as error:
            raise _damaged(self.folder, f"{error.filename} cannot be read ({error.strerror})") from error
        return self

    def _verify_checksums(self, splits: tuple[str, ...]) -> None:
        for name in self._files(splits):
            if not has_checksum(self.folder / name, self.info.checksums[name]):
                raise _damaged(self.folder, f"{name} does not match its checksum")

    def _verify_content(self, splits: tuple[str, ...]) -> None:
        """Formats 1 and 2 have no checksums, so compare their files with each other and with the fingerprint.

        The fingerprint covers all three splits, so it cannot verify a run's copy, which lacks the training split.
        """
        info = self.info
        try:
            vocabulary = self.encoder.tokenizer.get_vocab()
            json.loads((self.folder / PUNKT_FILE).read_bytes())
        except Exception as error:  # tokenizers raises plain Exception
            raise _damaged(self.folder, f"{TOKENIZER_FILE} or {PUNKT_FILE} is unreadable") from error
        tokens = next((counts.tokens for counts in info.splits.values() if counts.documents), 0)
        covered = {sum(length * count for length, count in counts.items()) for counts in info.lengths.values()}
        if covered != {tokens} or info.vocab_size != max(vocabulary.values()) + 1:
            raise _damaged(self.folder, f"{INFO_FILE} does not agree with the other files")
        hashes = {name: ContentHash() for name in SPLITS}
        for name in filter(self.has, splits):
            split = self.split(name)
            spells_bytes = info.settings.tokenizer in ("bpe", "gpt2")
            if name != "train" and not is_consistent(split.stream, info.splits[name].bytes, vocabulary, spells_bytes):
                raise _damaged(self.folder, f"the files in {name}/ do not agree with each other")
            hashes[name].add_split(split.stream, split.origins)
        if splits == SPLITS and fingerprint_of(self.folder / TOKENIZER_FILE, hashes.values()) != info.fingerprint:
            raise _damaged(self.folder, "its content does not match its fingerprint")

    def check_against(self, places: Iterable[Path]) -> None:
        """Refuse a run's copy of format 1 or 2 if the whole store lies at one of the `places` and differs from it."""
        if self.info.checksums:
            return
        for place in places:
            names = self._differences(place)
            if names and is_whole(place, fingerprint=self.info.fingerprint):
                raise _damaged(self.folder, f"{names[0]} differs from that in {place}")

    def _differences(self, other: Path) -> list[str]:
        """The held-out files that the fingerprint covers, and that are missing or different in the folder `other`."""
        names = [name for name in self._files(SPLITS[1:]) if name.endswith((".bin", TOKENIZER_FILE))]
        return [name for name in names if not has_checksum(other / name, file_digest(self.folder / name))]

    def copy_held_out(self, target: Path) -> None:
        """Copy all but the training split, which is what a run needs to encode text and to be evaluated.

        If `target` holds a copy and mending its arrays is enough, its other files stay. So a run keeps the sentence
        splitter that it began with.
        """
        if (target / INFO_FILE).exists():
            self._copy(self._differences(target), target)
        if not is_whole(target, SPLITS[1:], self.info.fingerprint):
            self._copy([*self._files(SPLITS[1:]), INFO_FILE], target)

    def _copy(self, names: list[str], target: Path) -> None:
        for name in names:
            with (self.folder / name).open("rb") as original, atomic_write(target / name) as copy:
                shutil.copyfileobj(original, copy)


def is_whole(folder: Path, splits: tuple[str, ...] = SPLITS, fingerprint: str | None = None) -> bool:
    """Whether the folder holds an undamaged store, and one with that fingerprint if a fingerprint is given."""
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


def _damaged(folder: Path, cause: str) -> HropeError:
    return HropeError(
        f"The corpus store {folder} is damaged: {cause}. Copy or prepare it again. If it lies in a run's folder, "
        "that run's training command restores it."
    )
