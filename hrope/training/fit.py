"""Put the model, data, callbacks and Trainer of a job together, and train."""

import logging
import warnings
from contextlib import ExitStack, suppress
from functools import partial

from pytorch_lightning.utilities.exceptions import SIGTERMException

from data_modules.base import HropeError
from data_modules.datamodule import BatchPlan, CorpusDataModule
from hrope.model.cost import flops_per_token
from hrope.model.transformer import Transformer
from hrope.runs.identity import group_name
from hrope.runs.manifest import CORPUS_FOLDER, RESUME_FILE, Manifest, installed_versions, source_commit
from hrope.runs.run import Run
from hrope.runs.tracking import Tracker
from hrope.runs.weights import load_weights
from hrope.training.advice import estimated_hours, warn_of_budget
from hrope.training.checkpoint import Row, read_checkpoint
from hrope.training.hardware import Hardware, build_trainer, micro_batch_size, peak_flops
from hrope.training.job import Job, Outcome, Probe
from hrope.training.module import LanguageModel
from hrope.training.monitor import Monitor, Outputs
from hrope.training.parts import ModelParts
from hrope.training.progress import ProgressDisplay
from hrope.training.records import Records
from hrope.training.stopping import StopRequest

log = logging.getLogger("hrope")


def fit(job: Job, parts: ModelParts, hardware: Hardware, probe: Probe | None) -> Outcome:
    settings, model = job.settings, parts.model
    checkpoint = read_checkpoint(job.folder / RESUME_FILE, job.identity)
    if checkpoint:
        load_weights(model, checkpoint["model"], job.folder / RESUME_FILE)
    first_step = checkpoint["step"] if checkpoint else 0
    micro = micro_batch_size(settings, hardware)
    plan = BatchPlan(
        settings.seed, settings.model.context, settings.batch_size, micro, settings.steps,
        first_step, hardware.rank, hardware.world_size,
    )  # fmt: skip
    # A trial of a few steps should not spend longer on validation than on training.
    windows = settings.validation_windows and min(settings.validation_windows, settings.steps * settings.batch_size)
    data = CorpusDataModule(job.store, parts.labeller, plan, windows)
    module = LanguageModel(model, settings.optim, plan, checkpoint["optimizer"] if checkpoint else None)
    module.totals = checkpoint["totals"] if checkpoint else module.totals
    rows = checkpoint["rows"] if checkpoint else []
    del checkpoint  # its copy of the weights
    model.activation_checkpointing = settings.activation_checkpointing
    if settings.compile is True or (settings.compile == "auto" and hardware.accelerator == "cuda"):
        model.compile_training()

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        _quieten_lightning()
        stop = stack.enter_context(StopRequest())
        monitor = Monitor(settings, data, stop, None)
        trainer = build_trainer(hardware, plan.accumulation, [monitor])
        if hardware.rank == 0:
            records = _open_records(job, parts, hardware, rows)
            if first_step == settings.steps:  # it was killed between the checkpoint and the manifest
                records.publish(model, first_step)
            else:
                monitor.outputs = _open_outputs(job, records, model, hardware, first_step, probe)
                stack.enter_context(monitor.outputs.display)
        try:
            if first_step < settings.steps and not stop.signal:
                trainer.fit(module, datamodule=data)
        except SIGTERMException:  # it came before our handler had replaced Lightning's
            stop.signal = 15
        except Exception as error:
            _close(monitor.outputs, Outcome("failed", str(error), 1))
            raise
        outcome = _outcome(job, first_step + trainer.global_step, stop.signal)
        _close(monitor.outputs, outcome)
    return outcome


def _outcome(job: Job, step: int, signal: int) -> Outcome:
    if step == job.settings.steps:
        return Outcome("finished", str(job.folder))
    detail = f"{job.folder} stopped at step {step}; the same command continues it"
    return Outcome("interrupted", detail, 128 + signal if signal else 1)


def _open_records(job: Job, parts: ModelParts, hardware: Hardware, rows: list[Row]) -> Records:
    job.store.copy_held_out(job.folder / CORPUS_FOLDER)
    manifest = Manifest(
        **job.inputs.model_dump(),
        identity=job.identity,
        config=job.settings,
        auto_bases=parts.auto_bases,
        parameters=sum(weight.numel() for weight in parts.model.parameters()),
        precision=hardware.precision,
        device=hardware.name,
        versions=installed_versions(),
        commit=source_commit(),
    )
    return Records(job.folder, manifest, rows)


def _open_outputs(
    job: Job, records: Records, model: Transformer, hardware: Hardware, first_step: int, probe: Probe | None
) -> Outputs:
    settings, manifest = job.settings, records.manifest
    manifest.step = first_step
    manifest.write(job.folder)
    log.info(
        "%s %s: %s parameters, %s on %s",
        f"Resuming at step {first_step}" if first_step else "Training",
        job.folder, f"{manifest.parameters:,}", hardware.precision, hardware.name,
    )  # fmt: skip
    per_token, peak = flops_per_token(settings.model, job.store.info.vocab_size), peak_flops(hardware)
    tokens_per_step = settings.batch_size * settings.model.context
    hours = estimated_hours(per_token * tokens_per_step * (settings.steps - first_step), peak, hardware.accelerator)
    warn_of_budget(settings, job.store.info.splits["train"].tokens, hours, hardware.accelerator)
    tracker = Tracker(
        settings.logger,
        job.folder,
        name=job.folder.name,
        group=group_name(settings, job.inputs),
        job_type="train",
        tags=[settings.model.name, settings.corpus.name, settings.scale_name, settings.tag],
        config=settings.model_dump(mode="json") | job.inputs.model_dump() | {"parameters": manifest.parameters},
    )
    display = ProgressDisplay(first_step, settings.steps, tokens_per_step, hardware.options.enable_progress_bar)
    return Outputs(records, tracker, display, partial(_probe_live, job, model, probe), peak / per_token)


def _probe_live(job: Job, model: Transformer, probe: Probe | None) -> Row:
    if probe is None or not job.settings.probe_documents:
        return {}
    run = Run(job.folder, device=str(model.embedding.weight.device), allow_code=True)
    run.model = model.eval()
    try:
        return probe(run)
    finally:
        model.train()


def _close(outputs: Outputs | None, outcome: Outcome) -> None:
    if outputs is None:
        return
    records = outputs.records
    if outcome.status in ("interrupted", "failed"):
        records.manifest.status = outcome.status
        records.manifest.error = outcome.detail if outcome.status == "failed" else None
        with suppress(HropeError):  # on a full disk the first error is the one to report
            records.manifest.write(records.folder)
    elif message := records.manifest.overfitting():
        log.warning("%s", message)
    outputs.tracker.finish(outcome.exit_code)


def _quieten_lightning() -> None:
    """Its banners and tips concern a set-up that we have already chosen."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for text in ("does not have many workers", "LeafSpec", "`srun` command is available"):
        warnings.filterwarnings("ignore", message=f".*{text}")
