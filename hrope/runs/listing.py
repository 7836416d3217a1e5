"""Many run folders at once: find them, say what state each is in, and free their space. No torch is imported."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_modules.settings import OPERATIONAL, SPLITS
from data_modules.store import INFO_FILE, Store
from hrope.core.errors import HropeError
from hrope.core.files import PARTIAL_SUFFIX, expand, file_digest, has_checksum, walk
from hrope.runs.differences import PRESETS, flatten, partition, varying
from hrope.runs.folder import CORPUS_FOLDER, METRICS_FILE, Manifest, RunFolder, weights_metadata
from hrope.runs.identity import describe

VERIFIED_BYTES = 32 * 10**6  # hashing more than this for each run would make a listing slow
NAMED = "model", "corpus", "scale", "recipe", "seed"  # what the name of a run's folder says
# For each of those names, the settings that come with it, by how their keys begin.
_GIVEN_BY = PRESETS | {"model": PRESETS["encoding"], "corpus": ("corpus.",)}


@dataclass(eq=False)
class Listed:
    """A run folder, as `hrope-runs` shows it."""

    folder: Path
    manifest: Manifest | None = None
    status: str = "damaged"  # or a `RunFolder.status`
    note: str = ""
    verified: bool = False  # whether the files were compared with their checksums
    differences: dict[str, Any] = field(default_factory=dict)  # the settings that set the run apart, beyond `names`

    @property
    def names(self) -> dict[str, Any]:
        if self.manifest is None:
            return dict.fromkeys(NAMED)
        config = self.manifest.config
        names = config.model.title, config.corpus.name, config.scale_name, config.recipe_name, config.seed
        return dict(zip(NAMED, names, strict=True))

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that act on the run's result, by dotted key."""
        if self.manifest is None:
            return {}
        corpus = self.manifest.config.corpus.model_dump(mode="json", exclude=OPERATIONAL)
        corpus["content"] = self.manifest.corpus_fingerprint[:6]
        return describe(self.manifest).settings | flatten(corpus, "corpus.")


def run_folders(places: Sequence[str]) -> list[Path]:
    """Return each folder at or below these places that looks like a run's, once.

    The search goes on below such a folder, so that a stray file hides no run.
    """
    found = {}
    for place in places:
        roots = expand(place)
        if not roots:
            raise HropeError(f"runs={place} does not exist. Name a run folder, or a folder that holds some.")
        for folder, subfolders, files in sorted(walk(*roots)):
            if (
                "run.json" in files
                or "last.safetensors" in files
                or (METRICS_FILE in files and CORPUS_FOLDER in subfolders)
            ):
                found[folder.resolve()] = folder
    return list(found.values())


def list_runs(places: Sequence[str], verify: bool = False) -> list[Listed]:
    """Inspect the runs at or below these places. With `verify`, the checksums of large runs are checked too."""
    runs = [_inspect(RunFolder(folder), verify) for folder in run_folders(places)]
    tables = [(run, run.settings) for run in runs if run.manifest]
    # Two scales differ in their width, so the width is shown only where it varies within one scale.
    for key in varying([table for _, table in tables]):
        givers = [name for name in NAMED if key.startswith(_GIVEN_BY.get(name, ()))]
        for peers in partition(tables, lambda pair: tuple(pair[0].names[name] for name in givers)):  # noqa: B023
            if key in varying([table for _, table in peers]):
                for run, table in peers:
                    run.differences[key] = table.get(key)
    return runs


def _inspect(files: RunFolder, verify: bool) -> Listed:
    """A finished run counts as damaged if a file is missing, has the wrong size, or fails a checksum that is tried."""
    run = Listed(files.path)
    try:
        run.manifest = manifest = files.read_manifest()
        if manifest.status == "finished":
            run.verified = verify or sum(stat.st_size for _, stat in files_below(files.path)) < VERIFIED_BYTES
            for path in {files.weights_file(), *files.weights_files()}:
                if "sha256" in weights_metadata(path) and run.verified:
                    files.check_weights(path)
            store = files.open_corpus(manifest)
            for split in filter(store.has, SPLITS[1:]):
                store.split(split)
            if run.verified:
                store.checked(SPLITS[1:])
        run.status = files.status(manifest)
        run.note = manifest.error or ""
    except (HropeError, OSError) as error:
        run.note = str(error)
    return run


def files_below(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield every file with its `stat`, without following a symbolic link."""
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            with suppress(OSError):  # a job may be replacing the file
                yield path, path.lstat()


def peers_by_run(folders: Iterable[Path]) -> dict[Path, list[Path]]:
    """For each run on text, list the runs among `folders` that have a copy of the same store, the oldest first."""
    dates = {}
    stores = {}
    for folder in folders:
        with suppress(OSError):
            info = folder / CORPUS_FOLDER / INFO_FILE
            dates[folder] = info.stat().st_mtime_ns
            stores[folder] = file_digest(info)
    oldest_first = sorted(stores, key=lambda folder: (dates[folder], folder))
    return {folder: peers for peers in partition(oldest_first, stores.get) for folder in peers}


def share_held_out(folder: Path, peers: list[Path]) -> int:
    """Replace a run's held-out files by hard links to the same bytes in an older peer. Return the bytes freed.

    Only files with a checksum are shared, so that each run notices if a peer's file is written to.
    """
    freed = 0
    corpus = folder / CORPUS_FOLDER
    with suppress(HropeError):  # a run that cannot share keeps its own copy
        checksums = Store(corpus).info.checksums
        for path, stat in files_below(folder):  # not from `corpus`, which may be a link out of the run
            checksum = checksums.get(os.path.relpath(path, corpus))
            originals = (peer.resolve() / path.relative_to(folder) for peer in peers)
            if checksum and _link(path, checksum, originals) and stat.st_nlink == 1:
                freed += stat.st_size
    return freed


def _link(path: Path, checksum: str, originals: Iterable[Path]) -> bool:
    """Link `path` to the first whole file among `originals` that comes before `path` itself, if there is one."""
    link = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    for original in originals:
        with suppress(OSError):  # the peer may be gone, another user's, or on another file system
            if original.samefile(path):
                break
            if original == original.resolve() and has_checksum(original, checksum) and has_checksum(path, checksum):
                link.hardlink_to(original)
                link.replace(path)
                return True
    return False


def clean(folder: Path, peers: list[Path]) -> tuple[dict[str, int], str]:
    """Free what a finished run does not need. Return the bytes that each thing freed, and why any was kept."""
    files = RunFolder(folder)
    checkpoint = files.resume_file
    freed = {}
    try:
        with FileLock(files.lock_file, timeout=0):
            manifest = files.read_manifest()
            last = weights_metadata(files.weights_file())
            if manifest.status != "finished" or last["step"] != manifest.step:
                return {}, "Its last weights are not those of a finished run."
            if shared := share_held_out(folder, peers):
                freed["its own copy of the held-out text"] = shared
            if checkpoint.is_file() and not checkpoint.is_symlink():
                if "sha256" not in last:
                    return freed, "Its weights have no checksum, so only resume.pt can show that they are whole."
                files.check_weights(files.weights_file())  # damaged weights are restored from the checkpoint
                stat = checkpoint.stat()
                checkpoint.unlink()
                freed[checkpoint.name] = stat.st_size if stat.st_nlink == 1 else 0
    except Timeout:
        return freed, "A training command is using it."
    except (HropeError, OSError) as error:
        return freed, str(error)
    return freed, ""
