"""One training job from top to bottom: the module and data, the callbacks and loggers, the Trainer, the fit."""

import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from hrope.core.errors import HropeError
from hrope.core.plugins import instantiate
from hrope.core.processes import Interrupted, StopRequest
from hrope.core.threads import sharing_cores
from hrope.model.cost import flops_per_token
from hrope.runs.manifest import METRICS_FILE, RESUME_FILE, Manifest, installed_versions, source_commit
from hrope.runs.run import Run
from hrope.runs.tracking import Tracker, wandb_description
from hrope.runs.weights import check_sample, load_weights
from hrope.training.checkpoint import AtomicCheckpointIO, MetricsRow, read_checkpoint
from hrope.training.hardware import Hardware, estimated_hours, micro_batch_size, peak_flops
from hrope.training.loggers import MetricsFile, TrackerLogger, check_tensorboard, tensorboard_logger
from hrope.training.optimizer import build_optimizer
from hrope.training.parts import build_parts
from hrope.training.plan import Job, Outcome
from hrope.training.precision import fastest_precision
from hrope.training.probe import Probe
from hrope.training.progress import ProgressDisplay, warn_of_budget
from hrope.training.recorder import Diverged, Outputs, Recorder, RunFiles
from hrope.training.validated import weights_in

log = logging.getLogger("hrope")

# What Lightning says of a set-up that we have already chosen, and announce ourselves.
_BANNERS = re.compile(
    r"\W*(Tip:|[GT]PU available|LOCAL_RANK|Initializing distributed|distributed_backend|Restor|Using \w+ Automatic"
    r"|You are using a CUDA|`Trainer|Running in `fast_dev_run`|Trainer already configured)"
)
_NEEDLESS_WARNINGS = (
    *(
        "does not have many workers",
        "persistent_workers",
        "LeafSpec",
        "`srun` command is available",
        "smaller than the logging interval",
    ),
    *(
        "sync_dist=True",
        "exists and is not empty",
        "Be aware that when using `ckpt_path`",
        "GPU available but not used",
    ),
)


class Training:
    """A job whose settings have all proved usable. Nothing is written until `run`."""

    def __init__(self, job: Job, hardware: Hardware, probe: Callable[[Run], MetricsRow] | None) -> None:
        state = read_checkpoint(job.folder / RESUME_FILE, job.identity)
        if state and (earlier := job.earlier_manifest()):
            hardware = replace(hardware, precision=earlier.precision)
        self.job, self.settings, self.hardware = job, job.settings, hardware
        step, rows, totals = (state["step"], state["rows"], state["totals"]) if state else (0, [], None)
        # A run can be over by its checkpoint alone: it was killed before it wrote its manifest, or lost its weights.
        self.final_weights = weights_in(state) if state and (state["finished"] or step == job.settings.steps) else None
        micro_batch = micro_batch_size(job.settings, hardware, job.store.info.vocab_size)
        self.module, self.data = build_parts(job, micro_batch, hardware.world_size, totals)
        if state and (saved := weights_in(state)).sample:  # training must not go on under other code
            load_weights(self.module.model, saved.tensors, job.folder / RESUME_FILE)
            check_sample(self.module.model, saved.sample, job.folder / RESUME_FILE, is_exact=False)
        self.module.reports_itself = False
        self.tracker = Tracker(self.settings.logger, job.folder.parent)
        build_optimizer(self.module.model, self.settings.optim)  # raises if it rejects its settings
        if self.settings.logger.name == "tensorboard":
            check_tensorboard()
        metrics = MetricsFile(job.folder / METRICS_FILE if hardware.rank == 0 else None, rows)
        self.recorder = Recorder(job, self.module, metrics, step)
        is_probed = job.settings.probe_documents and not job.settings.task
        probes = [Probe(job.folder, probe, self.recorder.add_to_row)] if probe and is_probed else []
        with _quiet_lightning():
            self.trainer = self._build_trainer([*probes, self.recorder], state)
        # Lightning's SIGTERM handler leaves without saving, and under DDP starts a broadcast that no other rank joins.
        self.trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    def _build_trainer(self, own_callbacks: list[pl.Callback], state: dict[str, Any] | None) -> pl.Trainer:
        hardware, options, accumulation = self.hardware, self.hardware.options, self.data.plan.accumulation
        callbacks = instantiate(options.callbacks)
        for entry, callback in zip(options.callbacks, callbacks, strict=True):
            if not isinstance(callback, pl.Callback):
                raise HropeError(f"{entry['_target_']} in trainer.callbacks is no pytorch_lightning.Callback.")
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(self.job.folder.resolve() / "checkpoints")
        plugins = [hardware.environment, AtomicCheckpointIO(state, accumulation)]
        if hardware.precision != "32-true":  # by its name alone, 16-mixed would silently become bf16 on a CPU
            plugins.append(MixedPrecision(hardware.precision, hardware.accelerator))  # type: ignore[arg-type]
        changeable: dict[str, Any] = {"enable_model_summary": False, "num_sanity_val_steps": 0}
        # An encoding may have parameters that a layer never uses, such as those of `embed` after the first layer.
        ddp = "ddp_find_unused_parameters_true" if self.settings.model.outside_encoding else "ddp"
        try:
            return pl.Trainer(
                accelerator=hardware.accelerator,
                devices=options.devices if isinstance(options.devices, list) else options.device_count,
                num_nodes=options.num_nodes,
                strategy=ddp if hardware.world_size > 1 else "auto",
                plugins=plugins,
                callbacks=[*callbacks, *own_callbacks],
                accumulate_grad_batches=accumulation,
                max_epochs=1,  # it holds all the steps
                val_check_interval=self.settings.validate_every * accumulation,  # Lightning counts micro-batches
                check_val_every_n_epoch=None,
                log_every_n_steps=self.settings.log_every,
                fast_dev_run=options.fast_dev_run,
                logger=False,  # `run` opens them
                enable_autolog_hparams=False,
                enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
                default_root_dir=self.job.folder,
                **changeable | instantiate(options.extra),
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise HropeError(f"Lightning rejects the trainer.* settings: {error}") from error

    def run(self) -> Outcome:
        """Train from the checkpoint in the job's folder, or from the start."""
        recorder = self.recorder
        recorder.metrics.save()
        files = self._open_files() if self.hardware.rank == 0 else None
        if self.final_weights:
            if files:
                files.publish(self.final_weights, recorder.metrics.rows, finished=True)
            return Outcome("finished", str(self.job.folder))

        outcome = Outcome("failed", "the job ended unexpectedly", 1)
        with ExitStack() as stack:
            stack.enter_context(_quiet_lightning())
            stop = stack.enter_context(recorder.stop)
            stack.callback(lambda: self._close(files, outcome))
            try:
                if files:
                    recorder.outputs = self._announce(files)
                self.trainer.loggers = [*(self._open_loggers(files) if files else ()), recorder.metrics]
                if recorder.outputs:
                    stack.enter_context(recorder.outputs.display)
                if not stop.signal or self.hardware.world_size > 1:  # ranks can only agree to stop once they have met
                    self._fit()
            except Exception as error:
                outcome = Outcome("failed", str(error), 1, isinstance(error, Diverged))
                raise
            outcome = self._outcome(stop)
        return outcome

    def _open_files(self) -> RunFiles:
        job, earlier = self.job, self.job.earlier_manifest()
        job.copy_inputs()
        manifest = Manifest(
            **job.inputs.model_dump(),
            identity=job.identity,
            step=self.recorder.saved_step,
            config=job.settings,
            auto_bases=self.module.model.auto_bases,
            parameters=sum(weight.numel() for weight in self.module.parameters() if weight.requires_grad),
            precision=self.hardware.precision,
            device=self.hardware.name,
            repeated_share=self.data.repeated_share,
            versions=installed_versions(),
            commit=source_commit(),
            wandb_id=earlier.wandb_id if earlier else None,
        )
        return RunFiles(job.folder, manifest)

    def _announce(self, files: RunFiles) -> Outputs:
        """Say what is about to be trained, and for how long."""
        job, settings, hardware, first_step = self.job, self.settings, self.hardware, self.recorder.saved_step
        files.manifest.write(job.folder)
        log.info(
            "%s %s: %s parameters, %s on %s",
            f"Resuming at step {first_step}" if first_step else "Training",
            job.folder, f"{files.manifest.parameters:,}", hardware.precision, hardware.name,
        )  # fmt: skip
        if settings.precision == "auto" and hardware.precision != (
            fastest := fastest_precision(settings, hardware.device)
        ):
            log.warning(
                "%s keeps this run comparable with what was trained before in %s, but %s is faster on this device. "
                "To use that, start a study in another run_root.",
                *(hardware.precision, job.folder.parent, fastest),
            )
        per_token, peak = flops_per_token(settings.model, job.store.info.vocab_size), peak_flops(hardware)
        tokens_per_step = settings.batch_size * settings.model.context
        hours = estimated_hours(per_token * tokens_per_step * (settings.steps - first_step), peak, hardware.accelerator)
        available = math.inf if settings.task else job.store.info.splits["train"].tokens
        warn_of_budget(settings.tokens, available, hours, hardware.accelerator)
        own_bar = hardware.options.enable_progress_bar and self.trainer.progress_bar_callback is None
        display = ProgressDisplay(first_step, settings.steps, tokens_per_step, own_bar)
        return Outputs(files, display, peak / per_token)

    def _open_loggers(self, files: RunFiles) -> Iterator[Logger]:
        folder, manifest, tracker = self.job.folder, files.manifest, self.tracker
        if self.settings.logger.name == "tensorboard":
            logger = tensorboard_logger(folder, self.recorder.saved_step)
            logger.log_hyperparams(self.settings.model_dump(mode="json"))
            yield logger
        tracker.start(manifest.wandb_id, **wandb_description(manifest, folder))
        if tracker.online_id not in (None, manifest.wandb_id):  # a new wandb run, perhaps for an old job
            manifest.wandb_id = tracker.online_id
            manifest.write(folder)
            tracker.log_past(folder)
        if tracker.run is not None:
            yield TrackerLogger(tracker)

    def _fit(self) -> None:
        resume_file = self.job.folder / RESUME_FILE if self.recorder.saved_step else None
        try:
            with suppress(Interrupted), sharing_cores():
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=resume_file)
        except (MisconfigurationException, RuntimeError) as error:
            if isinstance(error, MisconfigurationException) or str(error).startswith("Early stopping conditioned"):
                raise HropeError(f"Lightning rejects the trainer.* settings: {error}") from error
            raise

    def _outcome(self, stop: StopRequest) -> Outcome:
        folder, step = self.job.folder, self.recorder.saved_step
        if not self.recorder.finished:
            detail = f"{folder} stopped at step {step}; the same command continues it"
            return Outcome("interrupted", detail, 128 + stop.signal if stop.signal else 1)
        if step < self.settings.steps and self.hardware.rank == 0:
            log.info("A callback ended the run at step %d of %d.", step, self.settings.steps)
        return Outcome("finished", str(folder))

    def _close(self, files: RunFiles | None, outcome: Outcome) -> None:
        if files:
            files.note_end(outcome)
            if outcome.status == "finished" and (message := files.manifest.overfitting()):
                log.warning("%s: %s", self.job.folder.name, message)
        self.tracker.finish(outcome.exit_code)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners, but not what a profiler or a verbose callback has to say."""

    def is_news(record: logging.LogRecord) -> bool:
        return not _BANNERS.match(record.getMessage())

    names = "utilities.rank_zero", "accelerators.cuda", "utilities.distributed"
    loggers = [
        logging.getLogger(f"{top}.{name}") for top in ("pytorch_lightning", "lightning_fabric") for name in names
    ]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for text in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message=f".*{text}")
        for logger in loggers:
            logger.addFilter(is_news)
            stack.callback(logger.removeFilter, is_news)
        yield
