"""Skip a finished job, or hand it to `fit`. Lightning takes seconds to import, so a skipped job does without."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from hrope.config import LoggerSettings, TrainSettings
from hrope.core.errors import HropeError
from hrope.core.files import PARTIAL_SUFFIX, write_error
from hrope.runs.identity import weights_file
from hrope.runs.manifest import LOCK_FILE, RESUME_FILE, read_manifest
from hrope.runs.storage import peers_by_run, share_held_out
from hrope.runs.tracking import Tracker, under_agent, wandb_description
from hrope.training.options import TrainerOptions
from hrope.training.plan import Job, Outcome, plan_job

if TYPE_CHECKING:
    from hrope.runs.run import Run

log = logging.getLogger("hrope")

_LOCK_SECONDS = 5  # a job that was just stopped may still be saving


def train(settings: TrainSettings, probe: "Callable[[Run], dict[str, float]] | None" = None) -> Outcome:
    """Skip, start or resume a job. `probe` measures the live model at each validation, for the metrics."""
    if TrainerOptions.of(settings).fast_dev_run:
        return _try_out(settings, probe)
    return _train(plan_job(settings), probe)


def _train(job: Job, probe: "Callable[[Run], dict[str, float]] | None") -> Outcome:
    if job.is_finished():
        return _skipped(job)

    from hrope.training.fit import Training
    from hrope.training.hardware import choose_hardware

    hardware, is_new = choose_hardware(job.settings), not job.folder.exists()
    training = Training(job, hardware, probe) if is_new else None  # first, so that bad settings leave no folder
    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(_own(job.folder))
            if job.is_finished():
                return _skipped(job)
            stack.callback(_share_held_out, job.folder)  # last, when the jobs beside this one have their copies too
        if training is None or (job.folder / RESUME_FILE).exists():  # a checkpoint is read only under the lock
            training = Training(job, hardware, probe)
        return training.run()


def _share_held_out(folder: Path) -> None:
    share_held_out(folder, peers_by_run(folder.parent.glob("*")).get(folder, []))


def _try_out(settings: TrainSettings, probe: "Callable[[Run], dict[str, float]] | None") -> Outcome:
    """`trainer.fast_dev_run=n`: a whole job of n micro-batches, in a folder that is then removed."""
    from hrope.training.hardware import choose_hardware, micro_batch_size

    hardware = choose_hardware(settings)
    steps = int(hardware.options.fast_dev_run)
    micro = micro_batch_size(settings, hardware, settings.corpus.vocab_size)
    with tempfile.TemporaryDirectory() as scratch:
        brief = {
            "steps": steps,
            "validate_every": steps,
            "batch_size": micro * hardware.world_size,
            "micro_batch_size": micro,
            "trainer": settings.trainer | {"accumulate_grad_batches": None},
            "probe_documents": min(settings.probe_documents, 2),
            "snapshots": (),
            "run_root": scratch,
            "logger": LoggerSettings(),
        }
        outcome = _train(plan_job(settings.model_copy(update=brief)), probe)
    return Outcome(outcome.status, "a fast_dev_run, of which nothing was kept", outcome.exit_code)


def _skipped(job: Job) -> Outcome:
    job.reuse()
    log.info("Already finished: %s (tag=<name> starts a separate run)", job.folder)
    missing = [step for step in job.settings.snapshots if not weights_file(job.folder, step).exists()]
    if missing:
        log.warning("That run kept no snapshot of the steps %s. Train again with tag=<name> to get them.", missing)
    if under_agent() and os.environ.get("LOCAL_RANK", "0") == "0":  # the sweep's server waits for this job's metric
        tracker = Tracker(job.settings.logger, job.folder.parent)
        manifest = read_manifest(job.folder).model_copy(update={"config": job.settings})
        tracker.start(**wandb_description(manifest, job.folder))
        tracker.log_past(job.folder)
        tracker.finish(0)
    return Outcome("skipped", str(job.folder))


@contextmanager
def _own(folder: Path) -> Iterator[None]:
    """Keep other processes out of a run's folder, and clear what a killed one left half written."""
    lock = FileLock(folder / LOCK_FILE)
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
