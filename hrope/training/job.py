"""One training job: find its folder, then skip, start or resume it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock, Timeout

from data_modules.base import HropeError
from data_modules.cache import open_store
from data_modules.disk import PARTIAL_SUFFIX, write_error
from data_modules.store import Store
from data_modules.windows import check_trainable
from hrope.config import TrainSettings
from hrope.runs.identity import identity, inputs_of, run_folder, weights_file
from hrope.runs.manifest import MANIFEST_FILE, Inputs, read_manifest

if TYPE_CHECKING:
    from hrope.runs.run import Run

log = logging.getLogger("hrope")

Probe = Callable[["Run"], dict[str, float]]
_LOCK_SECONDS = 5  # a job that was just stopped may still be saving


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "skipped", "interrupted", "failed", "not started"]
    detail: str = ""
    exit_code: int = 0


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    store: Store
    inputs: Inputs
    folder: Path

    @property
    def identity(self) -> str:
        return identity(self.settings, self.inputs)

    def is_finished(self) -> bool:
        if not (self.folder / MANIFEST_FILE).exists():
            return False
        manifest = read_manifest(self.folder)
        if manifest.identity != self.identity:
            raise HropeError(f"{self.folder} holds a run with other settings. Move it away, or use tag=<name>.")
        return manifest.status == "finished" and is_whole(weights_file(self.folder, "last"))


def is_whole(weights: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(weights, "np"):
            return True
    except (OSError, SafetensorError):
        return False


def plan_job(settings: TrainSettings) -> Job:
    """Prepares the corpus, since its content is part of the run's identity. Needs no torch."""
    store = open_store(settings.corpus, settings.cache_dir)
    if settings.corpus.store is not None:
        corpus = store.info.settings.model_copy(update={"store": settings.corpus.store})
        settings = settings.model_copy(update={"corpus": corpus})
    for warning in store.info.warnings:
        log.warning("%s", warning)
    check_trainable(len(store.split("train").stream), settings.model.context)
    store.split("validation")
    inputs = inputs_of(settings, store.info.fingerprint)
    return Job(settings, store, inputs, run_folder(settings, inputs))


def train(settings: TrainSettings, probe: Probe | None = None) -> Outcome:
    """`probe` measures the live model at each validation; its values join the metrics."""
    job = plan_job(settings)
    if job.is_finished():
        return _skipped(job)

    from hrope.training.fit import fit
    from hrope.training.hardware import choose_hardware
    from hrope.training.parts import build_model

    hardware = choose_hardware(job.settings)
    parts = build_model(job)  # before the folder exists, so that bad settings leave nothing behind
    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(_own(job.folder))
            if job.is_finished():
                return _skipped(job)
        return fit(job, parts, hardware, probe)


def _skipped(job: Job) -> Outcome:
    log.info("Already finished: %s (tag=<name> starts a separate run)", job.folder)
    missing = [step for step in job.settings.snapshots if not weights_file(job.folder, step).exists()]
    if missing:
        log.warning("That run kept no snapshot of the steps %s. Train again with tag=<name> to get them.", missing)
    return Outcome("skipped", str(job.folder))


@contextmanager
def _own(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise HropeError(
            f"Another process is training {folder}. Wait for it, stop it, or start a separate run with tag=<name>."
        ) from None
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        for leftover in folder.rglob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        yield
    finally:
        lock.release()
