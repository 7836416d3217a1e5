"""Writes that either happen whole or not at all, and hashes of files."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hrope.core.errors import HropeError

PARTIAL_SUFFIX = ".partial"
_WRITE_ADVICE: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space or choose another folder"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Choose a folder that you can write to"),
    errno.ENAMETOOLONG: "Choose a shorter name",
}


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name[:40]}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_error(path: Path, error: OSError) -> HropeError:
    advice = _WRITE_ADVICE.get(error.errno, "Mend that or choose another folder")
    return HropeError(
        f"Could not write {path}: {error.strerror or error}. What was saved earlier is intact. "
        f"{advice}, then run the same command again."
    )


def write_json(path: Path, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def safe_name(name: str) -> str:
    """A user's name for something, made fit to be part of a file name."""
    return re.sub(r"[^\w.]+", "_", name).strip("._")[:40] or "_"


def file_digest(path: Path) -> str:
    """The checksum of a file: the SHA-256 of its bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_checksum(path: Path, checksum: str | None) -> bool:
    """Whether the file exists and has this checksum."""
    return path.is_file() and file_digest(path) == checksum
