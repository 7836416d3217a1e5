"""An input file: its lines of text, or its members if it is an archive. Both are read within the limits on size."""

import bz2
import gzip
import io
import lzma
import shlex
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from pydantic import InstanceOf

from data_modules.segment.document import Notes
from data_modules.settings import CorpusSettings
from hrope.core.errors import HropeError

MOST_EXPANSION = 100  # text compresses about fivefold
_NEVER_GUESSED = ("utf-7", "hz")  # they look like plain ASCII
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # valid UTF-8, or a byte-order mark


def _open_zstd(path: Path) -> Any:
    import pyarrow  # here, like chardet, so that the worker processes start without it

    return pyarrow.input_stream(path, "zstd", 65536)


_DECOMPRESSORS: dict[str, Callable] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


class Reading(CorpusSettings):
    """The settings of a corpus that is being read, with the notes on what was done."""

    notes: InstanceOf[Notes]

    @property
    def size_limit(self) -> int:
        """The characters that a document may have."""
        return max(int(self.max_document_mb * 1e6), 1)

    def check_size(self, size: int, place: str) -> None:
        """Refuse a document with too many characters."""
        if size > self.size_limit:
            raise HropeError(
                f"{place}: one document may have {self.max_document_mb:g} million characters, and this has "
                "more. Divide it into several files or rows, or raise corpus.max_document_mb."
            )


class File:
    """A file of a corpus, which may be compressed, and may have been unpacked from an archive."""

    def __init__(self, name: str, path: Path, room: int) -> None:
        self.name = name  # below the corpus's folder, and through any archives that the file lies in
        self.path = path
        self.room = room  # the bytes that the file may expand to
        self.folder, _, self.base_name = name.rpartition("/")
        lower = PurePath(name.lower())
        self._decompressor = _DECOMPRESSORS.get(lower.suffix)
        self.format = PurePath(lower.stem).suffix if self._decompressor else lower.suffix  # .csv for a.CSV.gz

    @property
    def size(self) -> int:
        """The bytes on the disk."""
        return self.path.stat().st_size

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed. Faults of the file surface as errors that name it."""
        try:
            with self._decompressor(self.path) if self._decompressor else self.path.open("rb") as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile) as error:
            fix = "Replace it or leave it out."
            if self._decompressor is _open_zstd:  # pyarrow cannot be given a larger window
                fix = f"If it was packed with --long, unpack it first: `zstd -d --long=31 {shlex.quote(self.name)}`."
            raise HropeError(f"Could not read {self.name}: {error}. {fix}") from error
        except (RuntimeError, ValueError) as error:  # a zip file's password, unknown compression or damaged name
            raise HropeError(f"Could not read {self.name}: {error}. Unpack it yourself.") from error

    def check_expansion(self, size: int) -> None:
        """Refuse a file that has expanded to more bytes than it has room for."""
        if size > self.room:
            raise HropeError(
                f"{self.name} is too large once unpacked: over {self.room / 1e6:,.0f} MB, and {MOST_EXPANSION} times "
                "what was packed. If that is as it should be, unpack it yourself or raise corpus.max_document_mb."
            )

    def head(self, size: int) -> bytes:
        """The first bytes. A compressed file is run through to its end, so that a bomb is refused before any work."""
        with self.open() as stream:
            head = block = stream.read(size)
            total = 0
            while block and self._decompressor:
                total += len(block)
                self.check_expansion(total)
                block = stream.read(1_000_000)
        return head


def is_text(file: File) -> bool:
    """Whether a file begins as text does, in any encoding."""
    import chardet

    return bool(chardet.detect(file.head(10_000))["encoding"])


def read_lines(file: File, reading: Reading, longest: int | None = None) -> Iterator[str]:
    """The lines with their own line ends.

    A line may have `longest` characters. By default that is a whole document with every character escaped. With
    a `longest` that a document can hold, a longer line comes in parts.
    """
    encoding = _choose_encoding(file, reading)
    longest = longest or 6 * reading.size_limit + 1000
    number = 1
    with file.open() as binary, io.TextIOWrapper(binary, encoding, newline="") as stream:
        try:
            while line := stream.readline(longest):
                if number <= 100 and "\0" in line:
                    raise HropeError(
                        f"{file.name}, line {number}: this is a binary file, not text. Unpack or convert it, "
                        "or leave it out. If it is text, name its encoding, as in corpus.encoding=utf-16-le."
                    )
                if len(line) == longest:
                    reading.check_size(longest, f"{file.name}, line {number}")
                yield line
                number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # the decoder works ahead of the lines, a block at a time
                number += error.object[: error.start].count(b"\n")
            raise HropeError(
                f"{file.name}, line {number}: not valid {encoding}. Mend the file, leave it out if it is binary, "
                "or name its encoding with corpus.encoding=<name>."
            ) from None


def _choose_encoding(file: File, reading: Reading) -> str:
    """The encoding that chardet is certain of, else `corpus.encoding`, else chardet's guess, with a warning."""
    import chardet

    head = file.head(50_000_000)
    found = chardet.detect(head, max_bytes=len(head) + 1, compat_names=False, exclude_encodings=_NEVER_GUESSED)
    encoding = found["encoding"] or "utf-8"
    if head.isascii() and not encoding.startswith(("utf", "iso2022")):  # ASCII, which a form feed makes chardet doubt
        encoding = reading.encoding or "utf-8"
    elif found["encoding"] not in _CERTAIN:
        is_damaged = _is_damaged_utf8(head, margin=5 if reading.encoding else 1)
        encoding = "utf-8" if is_damaged else reading.encoding or encoding
    is_guess = not reading.encoding and encoding not in _CERTAIN and found["mime_type"] == "text/plain"
    if is_guess and not reading.notes.counts[f"files read as {encoding}"]:
        reading.notes.warn(
            f"{file.name} is not UTF-8 and was read as {encoding}, which is a guess. If its text looks wrong, "
            "convert it to UTF-8, or give corpus.encoding=<name> for all the files that are not Unicode."
        )
    reading.notes.count(f"files read as {encoding}")
    return encoding


def _is_damaged_utf8(data: bytes, margin: int) -> bool:
    """Whether valid UTF-8 outnumbers the damage by `margin`, in characters beyond ASCII or in the lines with any.

    Such a file must be refused at its damaged line. A code page would garble the whole file for one bad byte.
    """
    lines = [line.decode(errors="replace") for line in data.splitlines() if not line.isascii()]
    damage = [line.count("\ufffd") for line in lines]
    beyond_ascii = sum(len(line) - len(line.encode("ascii", "ignore")) for line in lines)
    by_characters = beyond_ascii - sum(damage) >= margin * sum(damage)
    by_lines = damage.count(0) >= margin * sum(map(bool, damage))
    return bool(lines) and (by_characters or by_lines)


# Archives


@contextmanager
def unpacked(archive: File) -> Iterator[list[File]]:
    """An archive's members, as temporary files that are named by numbers. They share the archive's room."""
    archive.head(1)  # refuses a bomb
    unpack = _unzip if archive.format == ".zip" else _untar
    paths = {}
    total = 1
    with tempfile.TemporaryDirectory() as scratch:
        with archive.open() as stream:
            for number, (name, size, source) in enumerate(unpack(stream)):
                total += size
                archive.check_expansion(total)
                path = Path(scratch, str(number))
                with path.open("wb") as target:
                    shutil.copyfileobj(source, target, 4096)
                paths[f"{archive.name}/{name}"] = path
        yield [File(name, path, archive.room * path.stat().st_size // total) for name, path in sorted(paths.items())]


def _is_hidden(name: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.parts)


def _untar(stream: IO[bytes]) -> Iterator[tuple[PurePath, int, Any]]:
    """The name, size and content of each file in a tar file."""
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            name = PurePath(member.name.lstrip("/"))
            if member.isfile() and not _is_hidden(name):
                yield name, member.size, tar.extractfile(member)


def zip_members(zipped: zipfile.ZipFile) -> Iterator[tuple[PurePath, zipfile.ZipInfo]]:
    """The files in a zip file, with their names. Some tools on Windows write backslashes in names."""
    for member in zipped.infolist():
        name = PurePath(member.filename.replace("\\", "/").lstrip("/"))
        if not member.filename.endswith(("/", "\\")) and not _is_hidden(name):
            yield name, member


def _unzip(stream: IO[bytes]) -> Iterator[tuple[PurePath, int, Any]]:
    """The name, size and content of each file in a zip file. zipfile reads no more than that size."""
    zipped = zipfile.ZipFile(stream)
    for name, member in zip_members(zipped):
        if member.compress_type == zipfile.ZIP_BZIP2:  # zipfile would unpack any amount at once
            raise NotImplementedError("bzip2 within a zip file is not supported")
        yield name, member.file_size, zipped.open(member.filename)
