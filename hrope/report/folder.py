"""Replace the files of an earlier report, and lose nothing that a user wrote or changed in its folder."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from hrope.core.files import has_checksum, write_error, write_json

_INDEX_FILE = ".written.json"  # the SHA-256 of each file that we wrote, by name


def check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise write_error(out, error) from error


def replace_files(out: Path, files: dict[str, bytes]) -> None:
    """Write a report's files. A full disk leaves the earlier report whole, and two reports never mix."""
    check_writable(out)
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as staging:
            for number, (name, content) in enumerate(files.items()):
                (out / name).parent.mkdir(exist_ok=True)
                Path(staging, str(number)).write_bytes(content)
            _make_room(out, files)
            write_json(out / _INDEX_FILE, {name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
            for number, name in enumerate(files):
                shutil.move(Path(staging, str(number)), out / name)
    except OSError as error:
        raise write_error(out, error) from error


def _make_room(out: Path, names: Iterable[str]) -> None:
    """Delete our own unchanged files, and move any other file that has one of these names to a new subfolder."""
    try:
        written = dict(json.loads((out / _INDEX_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        written = {}
    for path in (*out.glob("*"), *out.glob("figures/*"), *out.glob("tables/*")):
        checksum = written.get(path.relative_to(out).as_posix())
        if checksum and not path.is_symlink() and has_checksum(path, checksum):
            path.unlink()

    # The file system decides what is in the way, since it may ignore case.
    moved = sorted(name for name in names if os.path.lexists(out / name))
    kept = next(out / f"kept-{n}" for n in count(1) if not os.path.lexists(out / f"kept-{n}"))
    for name in moved:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(out / name, kept / name)
    if moved:
        listed = ", ".join(moved[:3])
        if len(moved) > 3:
            listed += f" and {len(moved) - 3} more"
        logging.getLogger("hrope").warning("Moved to %s, since they may be your own work: %s.", kept, listed)
