"""Find the runs below some folders, and say why any is left out."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from data_modules.settings import SPLITS
from hrope.core.errors import HropeError
from hrope.core.walk import expand, walk
from hrope.runs.manifest import MANIFEST_FILE, METRICS_FILE, read_manifest
from hrope.runs.run import Run


def find_runs(places: Sequence[str], checkpoint: str | int, allow_code: bool) -> tuple[list[Run], dict[str, str]]:
    """The usable runs, and for each other folder the reason."""
    runs: dict[str, Run] = {}
    left_out = {}
    for folder in {folder.resolve(): folder for place in places for folder in sorted(_folders(place))}.values():
        try:
            run = _open_finished(folder, checkpoint, allow_code)
            if twin := runs.get(run.manifest.identity):
                raise HropeError(f"It has the same settings and seed as {twin.folder}, and would count twice.")
            runs[run.manifest.identity] = run
        except HropeError as error:
            left_out[str(folder)] = str(error)
    if not runs:
        reasons = "".join(f"\n  {folder}: {reason}" for folder, reason in left_out.items())
        raise HropeError(
            f"No finished run under {', '.join(places)}. Train one first, or name its folder with runs=<folder>."
            + reasons
        )
    return list(runs.values()), left_out


def _folders(place: str) -> Iterator[Path]:
    roots = expand(place)
    if not roots:
        raise HropeError(f"runs={place} does not exist. Name a run folder, or a folder that holds some.")
    for folder, subfolders, files in walk(*roots):
        if {MANIFEST_FILE, METRICS_FILE, "last.safetensors"} & set(files):
            subfolders.clear()
            yield folder


def _open_finished(folder: Path, checkpoint: str | int, allow_code: bool) -> Run:
    manifest = read_manifest(folder)
    if manifest.status != "finished":
        raise HropeError(
            f"Unfinished: {manifest.status} at step {manifest.step} of {manifest.config.steps}. "
            + (manifest.error or "Its training command continues it.")
        )
    run = Run(folder, checkpoint, allow_code=allow_code)
    # Each of these raises if its files are damaged or its code is not allowed.
    store = run.corpus.checked(SPLITS[1:])
    _ = run.step, run.labeller, [store.split(name).origins for name in SPLITS[1:] if store.has(name)]
    return run
