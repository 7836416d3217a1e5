"""Open one run; or find the runs below some folders, and say why any is left out."""

import re
from collections.abc import Sequence
from pathlib import Path

from data_modules.settings import SPLITS
from hrope.core.errors import HropeError
from hrope.core.plugins import NotAllowed
from hrope.core.seeds import digest
from hrope.runs.listing import run_folders
from hrope.runs.manifest import read_manifest
from hrope.runs.run import Run
from hrope.runs.task_run import TaskRun


def load_run(path: str | Path, checkpoint: str | int = "last", device: str = "cpu", allow_code: bool = False) -> Run:
    """Open a run folder, in eval mode. `checkpoint` is "last", "best" or a step.

    A run that was trained with an encoding or a label rule from outside hrope imports it only with `allow_code`.

    >>> hrope.load_run(folder, checkpoint="best").settings.model.name
    'hierarchical'
    """
    if re.fullmatch(r"[\w.-]+/[\w.-]+", str(path)) and not Path(path).parent.exists():
        raise HropeError(f"There is no folder {path}. For a model of the Hub, use hrope.load_pretrained.")
    run = _open(Path(path).expanduser(), checkpoint, device, allow_code)
    run.model  # noqa: B018 (a damaged run should fail here, not at its first use)
    return run


def _open(folder: Path, checkpoint: str | int, device: str, allow_code: bool) -> Run:
    run = (TaskRun if read_manifest(folder).config.task else Run)(folder, checkpoint, device, allow_code)
    run.corpus.checked(SPLITS[1:])
    return run


def find_runs(places: Sequence[str], checkpoint: str | int, allow_code: bool) -> tuple[list[Run], dict[str, str]]:
    """The usable runs, and for each other folder the reason."""
    runs: list[Run] = []
    seen: dict[str, Run] = {}
    left_out = {}
    for folder in run_folders(places):
        try:
            run = _open_finished(folder, checkpoint, allow_code)
            # Equal settings can have two identities: one run may name the precision that the other got by default.
            own = run.description
            keys = run.manifest.identity, digest([own.role, own.settings, own.training_fingerprint, run.seed])
            for key in seen.keys() & keys:
                raise HropeError(f"It has the same settings and seed as {seen[key].folder}, and would count twice.")
            seen |= dict.fromkeys(keys, run)
            runs.append(run)
        except NotAllowed:  # a report without these runs would answer another question
            raise
        except HropeError as error:
            left_out[str(folder)] = str(error)
    if not runs:
        reasons = "".join(f"\n  {folder}: {reason}" for folder, reason in left_out.items())
        raise HropeError(
            f"No finished run under {', '.join(places)}. Train one first, or name its folder with runs=<folder>."
            + reasons
        )
    return runs, left_out


def _open_finished(folder: Path, checkpoint: str | int, allow_code: bool) -> Run:
    manifest = read_manifest(folder)
    if manifest.status != "finished":
        raise HropeError(
            f"Unfinished: {manifest.status} at step {manifest.step} of {manifest.config.steps}. "
            + (manifest.error or "Its training command continues it.")
        )
    run = _open(folder, checkpoint, "cpu", allow_code)
    # Each of these raises if its files are damaged or its code is not allowed.
    store = run.corpus
    _ = run.step, run.labeller, [store.split(name).origins for name in SPLITS[1:] if store.has(name)]
    _ = run.model  # it must still give the outputs that its stored measurements came from
    run.release()
    return run
