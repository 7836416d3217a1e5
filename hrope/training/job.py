"""Skip a finished job, or take its folder and hand it to `fit.py`.

Lightning takes seconds to import, so only a job that trains imports `fit.py` and `hardware.py`.
"""

import logging
import os
import tempfile
from contextlib import ExitStack

from hrope.config import LoggerSettings, TrainSettings
from hrope.runs.listing import peers_by_run, share_held_out
from hrope.runs.tracking import Tracker, under_agent, wandb_description
from hrope.training.options import TrainerOptions
from hrope.training.plan import Job, Outcome, Probe, plan_job

log = logging.getLogger("hrope")


def train(settings: TrainSettings, probe: Probe | None = None) -> Outcome:
    """Skip, start or resume a job."""
    steps = int(TrainerOptions.of(settings).fast_dev_run)
    if not steps:
        return _train(plan_job(settings), probe)

    # `trainer.fast_dev_run=n` is a whole job of n micro-batches, in a folder that is then removed.
    from hrope.training.hardware import choose_hardware, micro_batch_size

    hardware = choose_hardware(settings)
    micro_batch = micro_batch_size(settings, hardware, settings.corpus.vocab_size)
    with tempfile.TemporaryDirectory() as scratch:
        brief = {
            "steps": steps,
            "validate_every": steps,
            "batch_size": micro_batch * hardware.world_size,
            "micro_batch_size": micro_batch,
            "trainer": settings.trainer | {"accumulate_grad_batches": None},
            "probe_documents": min(settings.probe_documents, 2),
            "snapshots": (),
            "run_root": scratch,
            "logger": LoggerSettings(),
        }
        outcome = _train(plan_job(settings.model_copy(update=brief)), probe)
    return Outcome(outcome.status, "a fast_dev_run, of which nothing was kept", outcome.exit_code)


def _train(job: Job, probe: Probe | None) -> Outcome:
    if job.is_finished():
        return _skip(job)

    from hrope.training.fit import Training
    from hrope.training.hardware import choose_hardware

    hardware = choose_hardware(job.settings)
    folder = job.folder
    # A new job is assembled before its folder is made, so that bad settings leave no folder.
    training = None if folder.exists() else Training(job, hardware, probe)
    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(job.files.lock())
            if job.is_finished():  # by the process that held the lock
                return _skip(job)
            # This comes last, when the jobs beside this one have their copies of the text too.
            stack.callback(lambda: share_held_out(folder, peers_by_run(folder.parent.glob("*")).get(folder, [])))
        if training is None or job.files.resume_file.exists():  # a checkpoint is read only under the lock
            training = Training(job, hardware, probe)
        return training.run()


def _skip(job: Job) -> Outcome:
    job.reuse()
    log.info(f"Already finished: {job.folder} (tag=<name> starts a separate run)")
    missing = [step for step in job.settings.snapshots if not job.files.weights_file(step).exists()]
    if missing:
        log.warning(f"That run kept no snapshot of the steps {missing}. Train again with tag=<name> to get them.")
    if under_agent() and os.getenv("LOCAL_RANK", "0") == "0":  # the sweep's server waits for this job's metric
        manifest = job.files.read_manifest()
        manifest.config = job.settings
        tracker = Tracker(job.settings.logger, job.folder.parent)
        tracker.start(**wandb_description(manifest, job.folder))
        tracker.log_past(job.files.metrics_file)
        tracker.finish(0)
    return Outcome("skipped", str(job.folder))
