"""Find the files that `corpus.path` names, their formats and the splits that their names give."""

import bz2
import glob
import gzip
import lzma
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePath
from typing import IO, Any

from data_modules.segment.document import Notes
from data_modules.settings import CorpusSettings
from hrope.core.errors import HropeError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARROW_CODECS = {".zst": "zstd", ".zstd": "zstd"}
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}


def find_files(pattern: str) -> dict[str, Path]:
    """The files of a file, folder or glob, by their names below its root. Hidden files are left out."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return {path.name: path}
    if path.is_dir():
        root, found = path, _below(path)
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        if not matches:
            raise HropeError(f"corpus.path={pattern} does not exist. Give a file, a folder or a glob.")
        root = Path(os.path.commonpath([match.parent for match in matches]))
        found = [file for match in matches for file in (_below(match) if match.is_dir() else [match])]
    return {file.relative_to(root).as_posix(): file for file in sorted(found) if file.is_file()}


def _below(folder: Path) -> list[Path]:
    everything = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 (it skips hidden names)
    return [folder / name for name in everything]


def readable_files(settings: CorpusSettings, formats: Collection[str], notes: Notes) -> dict[str, Path]:
    """The files of `corpus.path` in one of `formats`. A file named on its own is always tried."""
    assert settings.path is not None
    files = find_files(settings.path)
    if Path(settings.path).expanduser().is_file():
        return files
    readable = {name: path for name, path in files.items() if file_format(path) in formats}
    for name in files.keys() - readable.keys():
        notes.count(f"skipped files of an unknown type ({file_format(files[name]) or 'no extension'})")
    if not readable:
        raise HropeError(
            f"corpus.path={settings.path} holds no file that corpus={settings.name} reads "
            f"({', '.join(sorted(formats))}; also compressed). It has {len(files)} other files."
        )
    return readable


def file_format(path: Path) -> str:
    """The lower-case extension under any compression's."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _OPENERS or suffix in _ARROW_CODECS else suffix


def open_binary(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix in _ARROW_CODECS:
        import pyarrow

        return pyarrow.input_stream(str(path), compression=_ARROW_CODECS[suffix], buffer_size=1 << 16)
    return _OPENERS.get(suffix, open)(path, "rb")


def split_of(name: str) -> str | None:
    """The one split that a file's name gives, or else its nearest folder's name."""
    for part in reversed(PurePath(name.lower()).parts):
        splits = {SPLIT_NAMES[word] for word in re.split(r"[^a-z]+", part) if word in SPLIT_NAMES}
        if len(splits) == 1:
            return splits.pop()
    return None
