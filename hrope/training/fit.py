"""One training job from top to bottom: the model and its data, the Trainer, the loggers, and the fit."""

import logging
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision, TorchCheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from data_modules.datamodule import BatchPlan, CorpusDataModule, TaskDataModule
from data_modules.store.encoder import TOKENIZER_FILE
from data_modules.tasks.examples import TaskExamples
from data_modules.windows import validation_starts
from hrope.audit.faults import require_sound
from hrope.core.devices import sharing_cores
from hrope.core.errors import HropeError, log
from hrope.core.files import atomic_write, file_digest
from hrope.core.plugins import instantiate
from hrope.core.processes import Interrupted
from hrope.encodings.axial import unwrapped_base
from hrope.encodings.build import encoding_maker, shape_of
from hrope.evaluation.cost import flops_per_token
from hrope.model.graft import build_model
from hrope.model.labels import Labeller
from hrope.runs.folder import Manifest, RunFolder, initial_weights_file, installed_versions, source_commit
from hrope.runs.tracking import Tracker, wandb_description
from hrope.runs.weights import Weights, read_weights
from hrope.training.hardware import Hardware, estimated_hours, fastest_precision, micro_batch_size, peak_flops
from hrope.training.loggers import ProgressDisplay, TrackerLogger
from hrope.training.module import LanguageModel
from hrope.training.optimizer import build_optimizer
from hrope.training.plan import Job, Outcome
from hrope.training.recorder import Recorder, weights_in

_WINDOWS_FOR_SPAN = 1000
_MANY_PASSES = 4
_LARGEST_HEAP_BLOCK = 33_000_000  # in bytes
_LIGHTNINGS_OWN_FILE = r"/(pytorch_lightning|lightning_fabric)/(?!callbacks/)"
# Lightning's warnings about choices that hrope has made on purpose.
_NEEDLESS_WARNINGS = (
    "does not have many workers",
    "persistent_workers",
    "LeafSpec",
    "`srun` command is available",
    "smaller than the logging interval",
    "sync_dist=True",
    "exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "GPU available but not used",
)


def build_parts(job: Job, micro_batch_size: int, world_size: int) -> tuple[LanguageModel, CorpusDataModule]:
    """Return the LightningModule and the LightningDataModule of a job, before any training."""
    settings = job.settings
    shape = settings.model
    if encoding := shape.outside_encoding:
        require_sound(encoding_maker(shape), shape_of(shape), encoding.name)
    labeller = Labeller(shape, job.store.info.lengths, settings.seed)
    bases = {
        name: unwrapped_base(planes, axis.top, _widest_span(job, name))
        for (name, axis), planes in zip(shape.axes.items(), shape.planes, strict=True)
        if axis.base == "auto"
    }
    model = build_model(shape, job.store.info.vocab_size, bases, settings.seed)

    if settings.init_from is not None:
        path = initial_weights_file(settings.init_from)
        for folder in path.parents[:2]:  # the earlier run's folder, also from its snapshots/
            theirs = RunFolder(folder).corpus_folder / TOKENIZER_FILE
            has_tokenizers = theirs.is_file() and not settings.task
            if has_tokenizers and file_digest(theirs) != file_digest(job.store.folder / TOKENIZER_FILE):
                raise HropeError(
                    f"init_from={settings.init_from} was trained with another tokenizer, so its embeddings would mean "
                    f"other tokens here. Add corpus.tokenizer={theirs}"
                )
        # Frequencies that were fixed in the earlier run and are learnable in this one start at their fixed values.
        fresh = {name: value for name, value in model.state_dict().items() if ".log_scales." in name}
        Weights(fresh | read_weights(path).tensors, 0).load_into(model, path)

    plan = BatchPlan(
        settings.seed, shape.context, settings.batch_size, micro_batch_size, settings.steps, world_size=world_size
    )
    module = LanguageModel(model, settings.optim, plan, settings.compile, settings.activation_checkpointing)
    # A trial of a few steps should not spend longer on validation than on training.
    windows = settings.validation_windows and min(settings.validation_windows, settings.steps * settings.batch_size)
    data_module = TaskDataModule if settings.task else CorpusDataModule
    return module, data_module(job.store, labeller, plan, windows)


def _widest_span(job: Job, axis: str) -> int:
    """Return how far an axis's true coordinate ranges in a training window, so that a control gets the same base."""
    shape = job.settings.model
    context = shape_of(shape).context
    if shape.axes[axis].rule == "reading_order" or axis not in (*job.store.info.lengths, "token"):
        return context
    if isinstance(job.store, TaskExamples):
        windows = [(example.stream, 0) for example in job.store.examples["train"][1]]
    else:
        text = job.store.split("train").stream
        windows = [(text, start) for start in validation_starts(len(text), context, _WINDOWS_FOR_SPAN)]
    return max(
        int(np.ptp(stream.coordinates(start, min(start + context, len(stream)), shape.indexing)[axis]))
        for stream, start in windows
    )


class Training:
    """A job whose settings have all proved usable. Nothing is written until `run`."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        settings = job.settings

        # What an earlier start of this job has left.
        state = job.files.read_checkpoint(job.identity)
        earlier = job.earlier_manifest()
        if state and earlier:  # a resumed run keeps its precision on any device
            hardware = replace(hardware, precision=earlier.precision)
        self.job = job
        self.hardware = hardware

        # The model and its data.
        micro_batch = micro_batch_size(settings, hardware, job.store.info.vocab_size)
        module, self.data = build_parts(job, micro_batch, hardware.world_size)
        module.reports_itself = False
        module.is_monitored = bool(hardware.options.callbacks)
        build_optimizer(module.model, settings.optim)  # raises if the optimiser rejects its settings
        self.final_weights = None
        if state:
            module.totals = state["totals"].clone()
            module.logged = state.get("logged", {})
            saved = weights_in(state)
            if saved.sample:  # training must not go on under code that computes something else
                saved.load_into(module.model, job.files.resume_file)
            # The run may be over already: it was killed before it wrote its manifest, or it has lost its weights.
            if state.get("finished") or saved.step == settings.steps:
                self.final_weights = saved

        # The manifest, and what records the run.
        self.manifest = Manifest(
            **job.inputs.model_dump(),
            identity=job.identity,
            step=state.get("step", 0),
            config=settings,
            auto_bases=module.model.auto_bases,
            parameters=sum(weight.numel() for weight in module.parameters() if weight.requires_grad),
            precision=hardware.precision,
            device=hardware.name,
            repeated_share=self.data.repeated_share,
            versions=installed_versions(),
            commit=source_commit(),
            wandb_id=earlier.wandb_id if earlier else None,
        )
        self.recorder = Recorder(job.files, self.manifest, module, state.get("rows", []), hardware.rank == 0)
        self.tensorboard = None
        if settings.logger.name == "tensorboard":
            try:  # `purge_step` drops what a killed job had logged after its last checkpoint
                self.tensorboard = TensorBoardLogger(
                    job.folder, "", "tensorboard", default_hp_metric=False, purge_step=self.manifest.step + 1
                )
            except ModuleNotFoundError:
                raise HropeError(
                    "logger=tensorboard needs TensorBoard. Install hrope with its `tensorboard` extra."
                ) from None

        # The Trainer, with the user's callbacks in front of the Recorder.
        options = hardware.options
        accumulation = self.data.plan.accumulation
        callbacks = instantiate(options.callbacks)
        for entry, callback in zip(options.callbacks, callbacks, strict=True):
            if not isinstance(callback, pl.Callback):
                raise HropeError(f"{entry['_target_']} in trainer.callbacks is no pytorch_lightning.Callback.")
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(job.folder.resolve() / "checkpoints")
        plugins = [hardware.environment, _CheckpointIO(state, accumulation)]
        if hardware.precision != "32-true":  # by its name alone, 16-mixed would silently become bf16 on a CPU
            plugins.append(MixedPrecision(hardware.precision, hardware.accelerator))  # type: ignore[arg-type]
        # A user's encoding may have parameters that a layer never uses, such as those of `embed` after the first layer.
        ddp = "ddp_find_unused_parameters_true" if settings.model.outside_encoding else "ddp"
        passed_on = {"enable_model_summary": False, "num_sanity_val_steps": 0} | instantiate(options.model_extra)
        _quiet_lightning()
        try:
            self.trainer = pl.Trainer(
                accelerator=hardware.accelerator,
                devices=options.devices if isinstance(options.devices, list) else options.device_count,
                num_nodes=options.num_nodes,
                strategy=ddp if hardware.world_size > 1 else "auto",
                plugins=plugins,
                callbacks=[*callbacks, self.recorder],
                accumulate_grad_batches=accumulation,
                max_epochs=1,  # one epoch holds all the steps
                val_check_interval=settings.validate_every * accumulation,  # Lightning counts micro-batches
                check_val_every_n_epoch=None,
                log_every_n_steps=settings.log_every,
                fast_dev_run=options.fast_dev_run,
                logger=False,  # `run` opens the loggers
                enable_autolog_hparams=False,
                enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
                default_root_dir=job.folder,
                **passed_on,
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise HropeError(f"Lightning rejects the trainer.* settings: {error}") from error
        # Lightning's SIGTERM handler leaves without saving, and under DDP starts a broadcast that no other rank joins.
        # No public option turns that handler off, and no hook runs soon enough to replace it.
        self.trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    def run(self) -> Outcome:
        """Train from the checkpoint in the job's folder, or from the start."""
        job = self.job
        manifest = self.manifest
        recorder = self.recorder
        trainer = self.trainer
        recorder.metrics.save()
        if recorder.writes:
            job.copy_inputs()
        if self.final_weights:
            recorder.publish(self.final_weights, is_finished=True)
            return Outcome("finished", str(job.folder))

        # Once glibc has freed a block this large, it keeps a small model's activations between steps. Otherwise it
        # gives them back to the system after each step, and their page faults take a tenth of the time.
        np.empty(_LARGEST_HEAP_BLOCK, np.uint8)

        tracker = Tracker(job.settings.logger, job.folder.parent)
        has_bar = recorder.writes and self.hardware.options.enable_progress_bar and not trainer.progress_bar_callback
        recorder.display = ProgressDisplay(manifest.step, job.settings.steps, has_bar)
        resume_file = job.files.resume_file if manifest.step else None
        outcome = Outcome("failed", "the job ended unexpectedly", 1)
        with recorder.stop as stop:
            try:
                if recorder.writes:
                    job.files.write_manifest(manifest)
                    self._announce()
                    self._open_loggers(tracker)
                trainer.loggers.append(recorder.metrics)
                if not stop.signal or self.hardware.world_size > 1:  # ranks can only agree to stop once they have met
                    with recorder.display, suppress(Interrupted), sharing_cores():
                        trainer.fit(recorder.module, datamodule=self.data, ckpt_path=resume_file)
                if manifest.status == "finished":
                    outcome = Outcome("finished", str(job.folder))
                else:
                    detail = f"{job.folder} stopped at step {manifest.step}; the same command continues it"
                    outcome = Outcome("interrupted", detail, 128 + stop.signal if stop.signal else 1)
            except Exception as error:
                outcome = Outcome("failed", str(error), 1)
                # A callback's mistyped `monitor` shows only at the first validation.
                if isinstance(error, MisconfigurationException) or str(error).startswith("Early stopping conditioned"):
                    raise HropeError(f"Lightning rejects the trainer.* settings: {error}") from error
                raise
            finally:
                if recorder.writes:
                    recorder.close(outcome)
                    tracker.finish(outcome.exit_code)
        return outcome

    def _announce(self) -> None:
        """Say what is about to be trained, and warn of a run that is slow or may memorise its text."""
        job = self.job
        settings = job.settings
        hardware = self.hardware
        step = self.manifest.step
        action = f"Resuming at step {step}" if step else "Training"
        log.info(
            f"{action} {job.folder}: {self.manifest.parameters:,} parameters, {hardware.precision} on {hardware.name}"
        )
        fastest = fastest_precision(hardware.device, hardware.options.cpu_bf16)
        if settings.precision == "auto" and hardware.precision != fastest:
            log.warning(
                f"{hardware.precision} keeps this run comparable with what was trained before in {job.folder.parent}, "
                f"but {fastest} is faster on this device. To use that, start a study in another run_root."
            )
        per_token = flops_per_token(settings.model, job.store.info.vocab_size)
        peak = peak_flops(hardware)
        self.recorder.tokens_per_second_at_peak = peak / per_token
        hours = estimated_hours(per_token * settings.tokens * (1 - step / settings.steps), peak, hardware.accelerator)
        if hardware.accelerator == "cpu" and hours >= 1:
            log.warning(
                f"This run will take about {hours:,.0f} hours on this CPU. scale=laptop takes minutes; this scale is "
                "meant for a GPU. Ctrl-C stops it, and the same command continues it."
            )
        available = job.store.info.splits["train"].tokens
        passes = settings.tokens / available
        if passes > _MANY_PASSES and not settings.task:
            log.warning(
                f"The budget is {passes:,.0f} passes over the {available:,} training tokens, so the model may "
                "memorise them. Watch val_loss, or lower steps."
            )

    def _open_loggers(self, tracker: Tracker) -> None:
        """Give the Trainer the logger that `logger=` names."""
        job = self.job
        manifest = self.manifest
        if self.tensorboard:
            self.tensorboard.log_hyperparams(job.settings.model_dump(mode="json"))
            self.trainer.logger = self.tensorboard
        tracker.start(**wandb_description(manifest, job.folder), continues=manifest.wandb_id)
        if run := tracker.run:
            self.trainer.logger = TrackerLogger(tracker)
            if not run.offline and run.id != manifest.wandb_id:  # a new online run, perhaps of a job that began offline
                manifest.wandb_id = run.id
                job.files.write_manifest(manifest)
                tracker.log_past(job.files.metrics_file)


class _CheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all, and flushes it to the disk, which Lightning's writer does not."""

    def __init__(self, state: dict[str, Any], accumulation: int) -> None:
        """`state` is the checked content of resume.pt, which Lightning gets in place of reading that file again."""
        self.state = state
        self.accumulation = accumulation

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # a user's ModelCheckpoint may write to a bucket
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic_write(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's writer hides the OSError of a full disk behind its own error
                raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(error)) from None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Lightning counts micro-batches, and a run may resume with another number of those in a step.

        No public call sets those counts, so they are made anew from the step, as `on_train_batch_end` would see them.
        """
        state = self.state
        self.state = {}  # the state maps a file that will be replaced
        if not state:
            raise HropeError(f"A callback wants to load {path}, but a run resumes only from its own resume.pt.")

        def progress(**counts: int) -> dict[str, Any]:
            return {"total": counts, "current": counts}

        step = state["step"]
        batches = step * self.accumulation
        batch_progress = progress(ready=batches, started=batches, processed=batches, completed=batches - 1)
        optimizer_progress = {"step": progress(ready=step, completed=step), "zero_grad": progress()}
        loop = {
            "epoch_progress": progress(ready=1, started=1),
            "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
            "epoch_loop.batch_progress": batch_progress | {"is_last_batch": False},
            "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer_progress},
        }
        state["callbacks"].pop("Timer", None)  # trainer.max_time limits each start, not the whole run
        return state | {"loops": {"fit_loop": loop}}


def _quiet_lightning() -> None:
    """Hide Lightning's needless warnings, and its banners about a set-up that `_announce` describes."""
    for text in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", f".*{text}")
    for name in (
        "pytorch_lightning.utilities.rank_zero",
        "pytorch_lightning.accelerators.cuda",
        "lightning_fabric.utilities.rank_zero",
        "lightning_fabric.utilities.distributed",
    ):
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """Pass on warnings, and whatever Lightning's callbacks or the user's own code have to say."""
    return record.levelno > logging.INFO or not re.search(_LIGHTNINGS_OWN_FILE, record.pathname)
