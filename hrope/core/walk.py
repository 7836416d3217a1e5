"""Folders and globs, with links followed but no folder visited twice."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from hrope.core.errors import HropeError


def walk(*roots: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like `os.walk`, in sorted order, without hidden names. A link to a folder above itself is not followed."""
    seen: set[Path] = set()
    for root in roots:
        for name, subfolders, files in os.walk(root, followlinks=True):
            folder = Path(name)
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
    rest = Path(*path.parts[at + 1 :] or "*")
    folders = (folder for folder, _, _ in walk(*expand(str(Path(*path.parts[:at])))))
    return [match for folder in folders for match in expand(str(glob.escape(str(folder)) / rest))]


def find_files(pattern: str, key: str) -> dict[str, Path]:
    """The files of a file, folder or glob, each once, by their names below its root. `key` is the setting."""
    matches = expand(pattern)
    if not matches:
        raise HropeError(f"{key}={pattern} does not exist. Give a file, a folder or a glob.")
    root = Path(pattern).expanduser()
    root = root if root in matches and root.is_dir() else Path(os.path.commonpath([path.parent for path in matches]))
    below = [folder / name for folder, _, names in walk(*matches) for name in names]
    files = {file.resolve(): file for file in sorted(matches + below, reverse=True) if file.is_file()}
    return {file.relative_to(root).as_posix(): file for file in sorted(files.values())}
