"""Find the run folders below some folders, and say what state each is in. None of this needs torch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_modules.settings import OPERATIONAL, SPLITS
from data_modules.store import Store
from data_modules.tasks.examples import read_examples
from hrope.core.errors import HropeError
from hrope.core.walk import expand, walk
from hrope.runs.differences import PRESETS, partition, varying
from hrope.runs.identity import describe, flatten, weights_file
from hrope.runs.integrity import check_weights, weights_metadata
from hrope.runs.manifest import CORPUS_FOLDER, LOCK_FILE, MANIFEST_FILE, METRICS_FILE, Manifest, read_manifest
from hrope.runs.storage import files_below

VERIFIED_BYTES = 32 * 10**6  # hashing more than this for each run would make a listing slow
NAMED = "model", "corpus", "scale", "recipe", "seed"
# By how a setting's key begins, the names that give it its value.
_GIVEN_BY = {
    "model": PRESETS["encoding"],
    "recipe": PRESETS["recipe"],
    "scale": PRESETS["scale"],
    "corpus": ("corpus.",),
}


@dataclass
class Listed:
    """A run folder, as `hrope-runs` shows it."""

    folder: Path
    manifest: Manifest | None = None
    status: str = "damaged"  # or a manifest's, or diverged, or killed
    note: str = ""
    verified: bool = False  # whether its files were compared with their checksums
    differences: dict[str, Any] = field(default_factory=dict)  # the settings that set it apart, beyond `names`

    @property
    def names(self) -> dict[str, Any]:
        if self.manifest is None:
            return dict.fromkeys(NAMED)
        config = self.manifest.config
        names = config.model.title, config.corpus.name, config.scale_name, config.recipe_name, config.seed
        return dict(zip(NAMED, names, strict=True))


def run_folders(places: Sequence[str]) -> list[Path]:
    """Every folder that looks like a run's, once."""
    return list({folder.resolve(): folder for place in places for folder in sorted(_folders(place))}.values())


def _folders(place: str) -> Iterator[Path]:
    """The search goes on below each run, so that a stray file hides nothing."""
    roots = expand(place)
    if not roots:
        raise HropeError(f"runs={place} does not exist. Name a run folder, or a folder that holds some.")
    for folder, subfolders, files in walk(*roots):
        if {MANIFEST_FILE, "last.safetensors"} & set(files) or (METRICS_FILE in files and CORPUS_FOLDER in subfolders):
            yield folder


def list_runs(places: Sequence[str], verify: bool = False) -> list[Listed]:
    """`verify` checks the checksums of large runs too."""
    runs = [_inspect(folder, verify) for folder in run_folders(places)]
    tables = [(run, _settings_of(run.manifest)) for run in runs if run.manifest]
    # Two scales differ in their width, so the width is shown only where it varies within one scale.
    for key in varying([table for _, table in tables]):
        givers = [name for name, starts in _GIVEN_BY.items() if key.startswith(starts)]
        for peers in partition(tables, lambda each: tuple(each[0].names[name] for name in givers)):  # noqa: B023
            if varying([{key: table.get(key)} for _, table in peers]):
                for run, table in peers:
                    run.differences[key] = table.get(key)
    return runs


def _settings_of(manifest: Manifest) -> dict[str, Any]:
    corpus = manifest.config.corpus.model_dump(mode="json", exclude=OPERATIONAL)
    return describe(manifest).settings | flatten({"corpus": corpus | {"content": manifest.corpus_fingerprint[:6]}})


def _inspect(folder: Path, verify: bool) -> Listed:
    run = Listed(folder)
    try:
        run.manifest = manifest = read_manifest(folder)
        if manifest.status == "finished":
            size = sum(stat.st_size for _, stat in files_below(folder))
            run.verified = verify or size < VERIFIED_BYTES
            _check_files(folder, manifest, run.verified)
        killed = manifest.status == "running" and not _is_locked(folder)
        run.status = "diverged" if manifest.has_diverged else "killed" if killed else manifest.status
        run.note = manifest.error or ""
    except (HropeError, OSError) as error:
        run.note = str(error)
    return run


def _check_files(folder: Path, manifest: Manifest, verify: bool) -> None:
    """Raise a HropeError if a file is missing or of the wrong size, or with `verify` if its checksum is wrong."""
    for path in {weights_file(folder, "last"), *folder.glob("best.safetensors"), *folder.glob("snapshots/step-*")}:
        if "sha256" in weights_metadata(path) and verify:
            check_weights(path)
    if manifest.config.task:
        read_examples(manifest.config.task, folder, manifest.corpus_fingerprint)
        return
    store = Store(folder / CORPUS_FOLDER)
    if store.info.fingerprint != manifest.corpus_fingerprint:
        raise HropeError(f"{store.folder} is not the corpus that this run was trained on.")
    for split in filter(store.has, SPLITS[1:]):
        store.split(split)
    if verify:
        store.checked(SPLITS[1:])


def _is_locked(folder: Path) -> bool:
    """Whether a job holds the folder's lock. Unlike `FileLock`, this writes nothing."""
    import fcntl  # here, since Windows lacks it and every evaluation imports this module

    with suppress(FileNotFoundError), (folder / LOCK_FILE).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False
