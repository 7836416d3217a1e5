"""Open a file as text, in the encoding that it declares, is told or appears to have."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from data_modules.segment.document import Notes
from data_modules.settings import CorpusSettings
from data_modules.sources.local import file_format, open_binary
from hrope.core.errors import HropeError

_BLOCK = 1 << 20
_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_CODING_COMMENT = re.compile(rb"(?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")


@dataclass(frozen=True)
class Reading:
    """The few corpus settings that reading a file needs, and where to note what was done."""

    notes: Notes
    encoding: str | None = None
    column: str | None = None
    max_document_mb: float = CorpusSettings().max_document_mb

    @property
    def size_limit(self) -> int:
        return int(self.max_document_mb * 1e6)

    def check_size(self, text: str, where: str) -> None:
        if len(text) > self.size_limit:
            raise HropeError(
                f"{where}: one document may have {self.max_document_mb:g} million characters, and this has "
                "more. Divide it into several files or rows, or raise corpus.max_document_mb."
            )


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    """A stream with universal newlines. Faults of the file surface as errors that name it."""
    try:
        encoding = _choose_encoding(path, reading.encoding, reading.notes)
        try:
            with io.TextIOWrapper(open_binary(path), encoding=encoding) as stream:
                yield stream
        except UnicodeError:
            line, _ = _first_fault(path, encoding) or (1, b"")
            raise HropeError(
                f"{path}, line {line}: not valid {encoding}. Mend the file, or name its encoding with "
                "corpus.encoding=<name>."
            ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise HropeError(f"Could not read {path}: {error}. Replace the file or leave it out.") from error


def read_text(path: Path, reading: Reading) -> str:
    """A whole file that is one document."""
    with open_text(path, reading) as stream:
        text = stream.read(reading.size_limit + 1)
    reading.check_size(text, str(path))
    return text


def _choose_encoding(path: Path, told: str | None, notes: Notes) -> str:
    with open_binary(path) as file:
        head = file.read(1 << 16)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if told and told.startswith(("utf-16", "utf-32")):
        return told
    if wide := _unmarked_utf16(head):
        return wide
    if control := (re.search(b"\x00", head) or _many_controls(head)):
        line = head.count(b"\n", 0, control.start()) + 1
        raise HropeError(
            f"{path}, line {line}: this is a binary file, not text (it has the byte {control.group()!r}). "
            "Leave it out, or name its encoding with corpus.encoding=<name>."
        )
    if told:
        return told
    if file_format(path) == ".py" and (declared := _CODING_COMMENT.match(head)):
        try:
            return codecs.lookup(declared.group(1).decode()).name
        except LookupError:
            pass  # a wrong declaration says nothing; judge by the bytes
    fault = _first_fault(path, "utf-8")
    return "utf-8" if fault is None else _guess_legacy(path, *fault, head, notes)


def _many_controls(head: bytes) -> re.Match[bytes] | None:
    return _CONTROL.search(head) if len(_CONTROL.findall(head)) > max(3, len(head) / 20) else None


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(path: Path, encoding: str) -> tuple[int, bytes] | None:
    """The line of the first byte that does not decode, and the block around it."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_binary(path) as file:
        while True:
            block = file.read(_BLOCK)
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeDecodeError as error:
                return line + error.object.count(b"\n", 0, error.start), block
            except UnicodeError:
                return line, block
            if not block:
                return None


def _guess_legacy(path: Path, line: int, block: bytes, head: bytes, notes: Notes) -> str:
    from charset_normalizer import from_bytes

    as_utf8 = (head + block).decode("utf-8", errors="replace")
    broken = as_utf8.count("\ufffd")
    if sum(not character.isascii() for character in as_utf8) >= 2 * broken:
        return "utf-8"  # UTF-8 with a damaged spot: reading it fails there, and names the line
    # Western text has few bytes above 127, and detectors often mistake it for a neighbouring code page.
    encoding = "cp1252"
    if sum(byte > 127 for byte in block) > len(block) / 6 or _first_fault(path, encoding):
        best = from_bytes(block).best()
        encoding = best.encoding if best else "utf-8"
    notes.warn(
        f"{path} is not UTF-8 (line {line}) and was read as {encoding}, which is a guess. "
        f"Confirm it with corpus.encoding={encoding}, or name the right one."
    )
    return encoding
