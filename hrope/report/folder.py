"""Replace the files of an earlier report, and lose nothing that a user wrote or changed in its folder."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

from hrope.core.files import file_digest, write_error, write_json

_INDEX_FILE = ".written.json"  # the SHA-256 of each file that we wrote, by name


def check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise write_error(out, error) from error


def replace_files(out: Path, files: dict[str, bytes]) -> None:
    """A full disk leaves the earlier report whole, and at no moment do old files stand beside new ones."""
    check_writable(out)
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as staging:
            for number, (name, content) in enumerate(files.items()):
                (out / name).parent.mkdir(exist_ok=True)
                Path(staging, str(number)).write_bytes(content)
            _make_room(out, set(files))
            write_json(out / _INDEX_FILE, {name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
            for number, name in enumerate(files):
                shutil.move(Path(staging, str(number)), out / name)
    except OSError as error:
        raise write_error(out, error) from error


def _make_room(out: Path, names: set[str]) -> None:
    """Delete our own unchanged files, and move any other file that has one of these names to a new subfolder."""
    try:
        index = json.loads((out / _INDEX_FILE).read_bytes())
        # Earlier releases listed names only, so any of those files may have been edited.
        written = index if isinstance(index, dict) else dict.fromkeys(index)
    except (OSError, ValueError, TypeError):
        written = {}
    kept, moved = next(out / f"kept-{n}" for n in count(1) if not os.path.lexists(out / f"kept-{n}")), []
    for path in sorted((*out.glob("*"), *out.glob("figures/*"), *out.glob("tables/*"))):
        name = path.relative_to(out).as_posix()
        if written.get(name) and path.is_file() and not path.is_symlink() and file_digest(path) == written[name]:
            path.unlink()
        elif name in written and written[name] is None:
            moved.append(name)
    # The file system decides what is in the way, since it may ignore case.
    for name in (moved := sorted({*moved, *(name for name in names if os.path.lexists(out / name))})):
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(out / name, kept / name)
    if moved:
        listed = ", ".join(moved[:3]) + f" and {len(moved) - 3} more" * (len(moved) > 3)
        logging.getLogger("hrope").warning("Moved to %s, since they may be your own work: %s.", kept, listed)
