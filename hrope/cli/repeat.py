"""`repeat=`: the jobs that train some runs again, from their run.json and their copies of the user's code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hrope.cli.arguments import key_of
from hrope.config import TrainSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import not_allowed, plugins_in
from hrope.runs.folder import read_manifest
from hrope.runs.listing import run_folders
from hrope.training.hardware import choose_hardware
from hrope.training.plan import plan_job

_NEVER_INHERITED = "run_root", "cache_dir", "logger", "dry_run"
# The keys that replace a run's own if they are typed. They say where its inputs are, and on what it is trained.
_REPLACEABLE = r"corpus\.(path|store)|init_from|trainer\.(accelerator|devices|num_nodes)|micro_batch_size|compile"
# By the name of its hash, what to say if an input is not the run's own.
_CHANGED = {
    "code": "It has no whole copy of its code. Put that code, as it was, into the current folder.",
    "corpus_fingerprint": "The corpus differs from its own. Name the same text with corpus.path= or corpus.store=.",
    "initial_weights": "init_from holds other weights than it began from. Name those with init_from=.",
}


def repeated_jobs(own: dict[str, Any], typed: list[str]) -> Iterator[tuple[str, TrainSettings]]:
    """A job for each run that `repeat` names in the command's `own` settings. Raise if one would be another run."""
    folders = [folder.resolve() for folder in run_folders([own["repeat"]])]
    if not folders:
        raise HropeError(f"There is no run under {own['repeat']}. Name a run folder, or a folder that holds some.")
    for folder in folders:
        try:
            yield folder.name, _checked(folder, _settings(folder, own, typed), folders)
        except HropeError as error:
            raise HropeError(f"Nothing was trained, because {folder} cannot be repeated. {error}") from error


def _settings(folder: Path, own: dict[str, Any], typed: list[str]) -> TrainSettings:
    """A run's settings, with those that belong to this machine taken from the command's."""
    data = read_manifest(folder).config.model_dump(mode="json")
    data |= {key: own[key] for key in _NEVER_INHERITED} | {"repeat": str(folder)}
    for key in map(key_of, typed):
        if re.fullmatch(_REPLACEABLE, key):
            table, _, name = key.rpartition(".")
            data.get(table, data)[name] = own.get(table, own)[name]
        elif not key.startswith(("repeat", "allow_code", "hydra", *_NEVER_INHERITED)):
            raise HropeError(f"{key} would make it another run. Leave that setting out.")
    settings = TrainSettings(**data)

    # Even one of torch's functions can do harm under another's arguments, so only hrope's encodings need no trust.
    for plugin in (*settings.outside_code, *plugins_in(data)):
        if own["allow_code"] is not True and plugin.module != "hrope.encodings":
            raise not_allowed("It", plugin)
    return settings


def _checked(folder: Path, settings: TrainSettings, originals: list[Path]) -> TrainSettings:
    """The settings at the run's precision, once its code, its text and its first weights have proved the same."""
    manifest = read_manifest(folder)
    if choose_hardware(settings).precision != manifest.precision:
        settings = settings.with_precision(manifest.precision)
    job = plan_job(settings)
    for name, advice in _CHANGED.items():
        if getattr(job.inputs, name) != getattr(manifest, name):
            raise HropeError(advice)
    if job.folder.resolve() in originals:
        raise HropeError("Its repetition would lie among the runs to repeat. Name another folder with run_root=.")
    return settings
