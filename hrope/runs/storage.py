"""Keep run folders small: share their held-out text, and remove what a finished run no longer needs."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from data_modules.store import INFO_FILE
from hrope.core.errors import HropeError
from hrope.core.files import PARTIAL_SUFFIX, file_digest
from hrope.runs.identity import weights_file
from hrope.runs.integrity import check_weights, weights_metadata
from hrope.runs.manifest import CORPUS_FOLDER, LOCK_FILE, RESUME_FILE, read_manifest


def files_below(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Every file, without following a symbolic link."""
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with suppress(OSError):  # a job may be replacing it
            yield path, path.lstat()


def peers_by_run(folders: Iterable[Path]) -> dict[Path, list[Path]]:
    """For each run on text, those among `folders` that have a copy of the same store, the oldest first."""
    dated = []
    for folder in folders:
        with suppress(OSError):
            info = folder / CORPUS_FOLDER / INFO_FILE
            dated.append((info.stat().st_mtime_ns, folder, file_digest(info)))
    peers: dict[str, list[Path]] = {}
    for _, folder, store in sorted(dated):
        peers.setdefault(store, []).append(folder)
    return {folder: peers[store] for _, folder, store in dated}


def share_held_out(folder: Path, peers: list[Path]) -> int:
    """Replace a run's held-out files by hard links to the same bytes in an older peer. Returns the bytes freed.

    Only files with a checksum are shared, so each run notices if another's is written to. The cache's are never shared.
    """
    freed = 0
    with suppress(OSError, ValueError, KeyError, TypeError):  # a run that cannot share keeps its own copy
        checksums = json.loads((folder / CORPUS_FOLDER / INFO_FILE).read_bytes())["checksums"]
        for path, stat in files_below(folder):  # from the run's own folder, since its corpus may be a link
            if checksum := checksums.get(os.path.relpath(path, folder / CORPUS_FOLDER)):
                originals = (peer.resolve() / path.relative_to(folder) for peer in peers)
                freed += stat.st_size * (_link(path, checksum, originals) and stat.st_nlink == 1)
    return freed


def _link(path: Path, checksum: str, originals: Iterable[Path]) -> bool:
    link = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    for original in originals:
        with suppress(OSError):  # the peer may be gone, another user's, or on another file system
            if original.samefile(path):
                break
            if original == original.resolve() and file_digest(original) == checksum == file_digest(path):
                link.hardlink_to(original)
                link.replace(path)
                return True
    return False


def clean(folder: Path, peers: list[Path]) -> tuple[dict[str, int], str]:
    """Free what a finished run does not need. Returns the bytes freed by each thing, and why any was kept."""
    checkpoint, last, freed = folder / RESUME_FILE, weights_file(folder, "last"), {}
    try:
        with FileLock(folder / LOCK_FILE, timeout=0):
            manifest, metadata = read_manifest(folder), weights_metadata(last)
            if manifest.status != "finished" or int(metadata["step"]) != manifest.step:
                return {}, "Its last weights are not those of a finished run."
            if shared := share_held_out(folder, peers):
                freed["its own copy of the held-out text"] = shared
            if checkpoint.is_file() and not checkpoint.is_symlink():
                if "sha256" not in metadata:
                    return freed, f"Its weights have no checksum, so only {RESUME_FILE} can show that they are whole."
                check_weights(last)  # damaged weights are restored from the checkpoint
                stat = checkpoint.stat()
                checkpoint.unlink()
                freed[RESUME_FILE] = stat.st_size * (stat.st_nlink == 1)
    except Timeout:
        return freed, "A training command is using it."
    except (HropeError, OSError) as error:
        return freed, str(error)
    return freed, ""
