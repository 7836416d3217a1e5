"""Skip a finished job, or take its folder and hand it to `fit.py`.

Lightning takes seconds to import, so only a job that trains imports `fit.py` and `hardware.py`.
"""

import os
import tempfile
from pathlib import Path

from joblib import cpu_count

from hrope.config import LoggerSettings, TrainSettings
from hrope.core.errors import log
from hrope.runs.folder import read_manifest
from hrope.runs.listing import peers_by_run, share_held_out
from hrope.runs.tracking import Tracker, under_agent, wandb_description
from hrope.training.options import TrainerOptions
from hrope.training.plan import Job, Outcome, plan_job


def train(settings: TrainSettings) -> Outcome:
    """Skip, start or resume a job."""
    steps = int(TrainerOptions.of(settings).fast_dev_run)
    if not steps:
        return _train(plan_job(settings))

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
        outcome = _train(plan_job(settings.model_copy(update=brief)))
    return Outcome(outcome.status, "a fast_dev_run, of which nothing was kept", outcome.exit_code)


def _train(job: Job) -> Outcome:
    earlier = job.earlier_manifest()
    if job.is_finished():
        return _skip(job)

    import torch

    from hrope.training.fit import Training
    from hrope.training.hardware import choose_hardware

    if job.settings.repeat and (threads := read_manifest(Path(job.settings.repeat)).threads):
        torch.set_num_threads(min(threads, cpu_count()))

    # The job is assembled before it takes its folder, so that bad settings leave no folder.
    training = Training(job, choose_hardware(job.settings))
    training.manifest.command = os.getenv("HROPE_COMMAND")
    training.manifest.threads = torch.get_num_threads()
    if training.hardware.rank != 0:
        return training.run()
    with job.files.lock():
        if job.earlier_manifest() == earlier:
            try:
                return training.run()
            finally:  # last, when the jobs beside this one have their copies of the text too
                peers = peers_by_run(job.folder.parent.glob("*"))
                share_held_out(job.folder, peers.get(job.folder, []))
    del training
    return _train(job)  # another process trained this run while this process waited for the lock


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
