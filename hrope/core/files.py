"""Files: find them, write them whole or not at all, and take their checksums."""

import errno
import glob
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hrope.core.errors import HropeError

PARTIAL_SUFFIX = ".partial"


def walk(*roots: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like `os.walk`, in sorted order and without hidden names.

    Links are followed, but no folder is visited twice, and a link to a folder above itself is not followed.
    """
    seen: set[Path] = set()
    for root in roots:
        for path, subfolders, files in os.walk(root, followlinks=True):
            folder = Path(path)
            real = folder.resolve()
            if real in seen or (folder.is_symlink() and real in folder.parent.resolve().parents):
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            yield folder, subfolders, [name for name in files if not name.startswith(".")]


def expand(pattern: str) -> list[Path]:
    """The path itself if it exists, else what it matches as a glob. Python's own `**` would run round a link's loop."""
    path = Path(pattern).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return [path]
    if "**" not in path.parts:
        return sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 (it skips hidden names)
    at = path.parts.index("**")
    roots = expand(str(Path(*path.parts[:at])))
    rest = Path(*path.parts[at + 1 :] or "*")
    return [match for folder, _, _ in walk(*roots) for match in expand(str(glob.escape(str(folder)) / rest))]


def find_files(pattern: str, key: str) -> dict[str, Path]:
    """The files that the setting `key=pattern` names, each once, by their paths below their common folder."""
    matches = expand(pattern)
    if not matches:
        raise HropeError(f"{key}={pattern} does not exist. Give a file, a folder or a glob.")
    root = Path(pattern).expanduser()
    if not (root in matches and root.is_dir()):
        root = Path(os.path.commonpath([path.parent for path in matches]))
    below = [folder / name for folder, _, names in walk(*matches) for name in names]
    # Of several links to one file, the first in sorted order stays.
    files = {file.resolve(): file for file in sorted(matches + below, reverse=True) if file.is_file()}
    return {file.relative_to(root).as_posix(): file for file in sorted(files.values())}


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name[:40]}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Within this block, a failed write gives a message with advice that fits its cause."""
    try:
        yield
    except OSError as error:
        advice = "Mend that or choose another folder"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "Free some disk space or choose another folder"
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            advice = "Choose a folder that you can write to"
        elif error.errno == errno.ENAMETOOLONG:
            advice = "Choose a shorter name"
        raise HropeError(
            f"Could not write {path}: {error.strerror or error}. What was saved earlier is intact. "
            f"{advice}, then run the same command again."
        ) from error


def check_writable(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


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


def read_checksums(index: Path) -> dict[str, str]:
    """The checksum of each file that hrope wrote into a folder, by name. A missing or damaged index names none."""
    try:
        return dict(json.loads(index.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
