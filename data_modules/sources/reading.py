"""An input file and its lines of text, read within the limits on size."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePath
from typing import IO, Any, Literal

from data_modules.segment.document import Notes
from data_modules.settings import Layout
from hrope.core.errors import HropeError

MOST_EXPANSION = 100  # text compresses about fivefold
_OPENERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".gz", ".tgz"), gzip.open),
    **dict.fromkeys((".zst", ".zstd"), lambda path: import_module("pyarrow").input_stream(path, "zstd", 1 << 16)),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_NEVER_GUESSED = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")  # look like ASCII
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # valid UTF-8, or a byte-order mark


@dataclass(frozen=True)
class Reading:
    """The corpus settings that reading a file needs, and where to note what was done."""

    notes: Notes
    size_limit: int = 50_000_000  # the characters that a document may have
    encoding: str | None = None
    column: str | None = None
    header: int | None = None
    quoting: str = "auto"
    layout: Literal["auto"] | Layout = "auto"

    def check_size(self, size: int, where: str) -> None:
        if size > self.size_limit:
            raise HropeError(
                f"{where}: one document may have {self.size_limit / 1e6:g} million characters, and this has "
                "more. Divide it into several files or rows, or raise corpus.max_document_mb."
            )


@dataclass(frozen=True)
class File:
    name: str  # below the corpus's folder, and through any archives that it lies in
    path: Path
    room: int  # the bytes that it may expand to

    @property
    def format(self) -> str:
        """The lower-case extension under any compression's."""
        name = PurePath(self.name.lower())
        return PurePath(name.stem).suffix if name.suffix in _OPENERS else name.suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its bytes, decompressed. Faults of the file surface as errors that name it."""
        try:
            with _OPENERS.get(PurePath(self.name.lower()).suffix, lambda path: path.open("rb"))(self.path) as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise HropeError(f"Could not read {self.name}: {error}. Replace it or leave it out.") from error

    def check_expansion(self, size: int) -> None:
        if size > self.room:
            raise HropeError(
                f"{self.name} is too large once unpacked: over {self.room / 1e6:,.0f} MB, and {MOST_EXPANSION} times "
                "what was packed. If that is as it should be, unpack it yourself or raise corpus.max_document_mb."
            )

    def head(self, size: int) -> bytes:
        """Its first bytes. A compressed file is run through to its end, so that a bomb is refused before any work."""
        with self.open() as stream:
            head = block = stream.read(size)
            size = 0
            while block and PurePath(self.name.lower()).suffix in _OPENERS:
                self.check_expansion(size := size + len(block))
                block = stream.read(1 << 20)
        return head


def read_lines(file: File, reading: Reading, longest: int | None = None) -> Iterator[str]:
    """The lines with their own line ends. By default one may be as long as a document with every character escaped."""
    encoding, longest, number = _choose_encoding(file, reading), longest or 6 * reading.size_limit + 1000, 0
    with file.open() as binary, io.TextIOWrapper(binary, encoding, newline="") as stream:
        try:
            for number, line in enumerate(iter(lambda: stream.readline(longest), ""), start=1):
                if number <= 100 and "\0" in line:
                    raise HropeError(
                        f"{file.name}, line {number}: this is a binary file, not text. Unpack or convert it, "
                        "or leave it out. If it is text, name its encoding, as in corpus.encoding=utf-16-le."
                    )
                if len(line) == longest:
                    reading.check_size(longest, f"{file.name}, line {number}")
                yield line
        except UnicodeError as error:
            number += 1 + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            raise HropeError(
                f"{file.name}, line {number}: not valid {encoding}. Mend the file, leave it out if it is binary, "
                "or name its encoding with corpus.encoding=<name>."
            ) from None


def plain(name: str) -> str:
    """The name of a column or key, as it is compared."""
    return name.strip().casefold()


def _choose_encoding(file: File, reading: Reading) -> str:
    import chardet  # here, like pyarrow, so that the worker processes start without it

    head = file.head(50_000_000)
    found = chardet.detect(head, max_bytes=len(head) + 1, compat_names=False, exclude_encodings=_NEVER_GUESSED)
    is_ascii = head.isascii() and b"\0" not in head and b"\x1b" not in head  # chardet doubts it after a form feed
    guess = None if is_ascii or found["encoding"] == "ascii" else found["encoding"]
    if guess not in _CERTAIN and _is_mostly_utf8(head, margin=5 if reading.encoding else 1):
        guess = "utf-8"  # so that reading stops at the damaged line
    encoding = guess if guess in _CERTAIN else reading.encoding or guess or "utf-8"
    is_sure = reading.encoding or encoding in _CERTAIN or found["mime_type"] != "text/plain"  # other types declare it
    if not (is_sure or reading.notes.counts[f"files read as {encoding}"]):
        reading.notes.warn(
            f"{file.name} is not UTF-8 and was read as {encoding}, which is a guess. If its text looks wrong, "
            "convert it to UTF-8, or give corpus.encoding=<name> for all the files that are not Unicode."
        )
    reading.notes.count(f"files read as {encoding}")
    return encoding


def _is_mostly_utf8(data: bytes, margin: int) -> bool:
    """Whether more of its characters beyond ASCII, or of its lines with any, are valid UTF-8 than are not.

    Text in other encodings is valid only here and there, by chance.
    """
    lines = (
        [line.decode(errors="replace") for line in data.splitlines() if not line.isascii()]
        if not data.isascii()
        else []
    )
    damage = [count for line in lines if (count := line.count("\ufffd"))]
    valid = sum(len(line) - len(line.encode("ascii", "ignore")) for line in lines) - sum(damage)
    return bool(lines) and (valid >= margin * sum(damage) or len(lines) - len(damage) >= margin * len(damage))
