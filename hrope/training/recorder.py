"""The callback that makes a Lightning fit into a run: after each step it may log a row, save, or stop."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, Timer, WeightAveraging
from torch import distributed

from hrope.core.errors import HropeError
from hrope.core.processes import Interrupted, StopRequest
from hrope.runs.identity import in_short, weights_file
from hrope.runs.manifest import RESUME_FILE, Manifest
from hrope.runs.weights import sample_output, save_weights
from hrope.training.checkpoint import MetricsRow, RunState
from hrope.training.loggers import MetricsFile
from hrope.training.module import LanguageModel
from hrope.training.plan import Job, Outcome
from hrope.training.progress import ProgressDisplay
from hrope.training.validated import Weights, check_reproducible, copy_weights, weights_in

_SECONDS_BETWEEN_SAVES = 300  # where `checkpoint_every` names no steps


class Diverged(HropeError):
    """The loss or the weights are no longer finite."""


class RunFiles:
    """Writes a run's weights and its manifest. Only rank zero has one."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._unsaved_best: Weights | None = None

    def save_weights(self, name: str | int, weights: Weights) -> None:
        path = weights_file(self.folder, name)
        save_weights(weights.tensors, path, weights.step, self.manifest.identity, weights.sample)

    def keep_if_best(self, weights: Weights, row: MetricsRow, earlier: list[MetricsRow]) -> None:
        """Early in a run every validation is the best so far, so the weights wait in memory for `save_best`."""
        if all(row["val_loss"] < other["val_loss"] for other in earlier if "val_loss" in other):
            self._unsaved_best = weights

    def save_best(self) -> None:
        if self._unsaved_best:
            self.save_weights("best", self._unsaved_best)
            self._unsaved_best = None

    def publish(self, weights: Weights, rows: list[MetricsRow], finished: bool) -> None:
        """Bring the last weights and the manifest up to a saved checkpoint. The manifest goes last."""
        self.save_weights("last", weights)
        manifest = self.manifest
        manifest.step = weights.step
        if validations := [row for row in rows if "val_loss" in row]:
            best = min(validations, key=lambda row: row["val_loss"])
            manifest.best_step, manifest.best_validation_loss = int(best["step"]), best["val_loss"]
            manifest.last_validation_loss = validations[-1]["val_loss"]
            manifest.last_validation_accuracy = validations[-1].get("val_accuracy")
        if finished:
            manifest.status = "finished"
        manifest.write(self.folder)

    def note_end(self, outcome: Outcome) -> None:
        """Say in the manifest why a run stopped short."""
        if outcome.status in ("interrupted", "failed") and self.manifest.status != "finished":
            self.manifest.status = outcome.status
            self.manifest.error = outcome.detail if outcome.status == "failed" else None
            self.manifest.has_diverged = outcome.has_diverged
            with suppress(HropeError):  # on a full disk the first error is the one to report
                self.manifest.write(self.folder)
                self.save_best()


@dataclass
class Outputs:
    """Where a job's results go. Only rank zero has these."""

    files: RunFiles
    display: ProgressDisplay
    tokens_per_second_at_peak: float


class Recorder(Checkpoint):
    """Lightning calls a `Checkpoint` after the other callbacks, so this one saves their state and sees them stop."""

    def __init__(self, job: Job, module: LanguageModel, metrics: MetricsFile, saved_step: int) -> None:
        self.job, self.module, self.metrics, self.stop = job, module, metrics, StopRequest(can_break_off=True)
        self.outputs: Outputs | None = None
        self.saved_step, self.finished = saved_step, False  # as the checkpoint on disk has them
        self._ending = False  # whether a callback has asked to end the run, which waits for the end of the step
        self._out_of_time = False  # whether trainer.max_time has passed, which only interrupts the run
        self._row: MetricsRow = {}
        self._validated: Weights | None = None  # from a validation until the end of its step
        optimizer, encoding = job.settings.optim.target, job.settings.model.outside_encoding
        named = [optimizer, encoding.name if encoding else None]
        # The outside code that could change the model, as an error message names it.
        self._suspects = " or ".join([*map(in_short, job.settings.active_callbacks), *filter(None, named)])
        self._host_group: Any = None
        self._totals: torch.Tensor | None = None  # set while our own checkpoint is being saved
        self._timed_from = 0, 0.0  # a step, and the clock at its end
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.outputs and self.module.global_step == 0 and 0 in self.job.settings.snapshots:
            self.outputs.files.save_weights(0, self._weights())
        self._timed_from = self.module.global_step, time.perf_counter()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.should_stop:
            timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
            left = [seconds for timer in timers if (seconds := timer.time_remaining()) is not None]
            self._out_of_time = trainer.strategy.broadcast(min(left, default=1) <= 0)
            self._ending |= not self._out_of_time
            trainer.should_stop = False
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        settings, step = self.job.settings, self.module.global_step
        trainer.should_stop = self._ending or step == settings.steps  # Lightning validates before it stops
        validates = trainer.should_stop or step % settings.validate_every == 0
        self._row = self._training_row() if validates or step == 1 or step % settings.log_every == 0 else {}
        if not validates:
            self._end_step(trainer)

    def add_to_row(self, values: MetricsRow) -> None:
        """Log further values with those of the current step."""
        self._row |= values

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if not (self._validated or trainer.sanity_checking) and (self.outputs or self._suspects):
            self._validated = copy_weights(self.module)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._row |= self.module.last_validation
        if not math.isfinite(self._row["val_loss"]):
            raise self._diverged("validation loss")
        if self._validated and self._suspects:
            check_reproducible(self.module, self._validated, self._suspects)
        if self._validated and self.outputs:
            self.outputs.files.keep_if_best(self._validated, self._row, self.metrics.rows)
        self._end_step(trainer)
        self._validated = None

    def _weights(self) -> Weights:
        """The weights that stand for this step: those that were validated, else any running average, else the live."""
        if self._validated:
            return self._validated
        trainer, checkpoint = self.module.trainer, {"state_dict": self.module.state_dict()}
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
                callback.on_save_checkpoint(trainer, self.module, checkpoint)
        return weights_in(checkpoint | {"step": self.module.global_step, "sample": self._live_sample()})

    def _live_sample(self) -> tuple[float, ...]:
        """That of the weights being trained. There is none if a callback may save other weights in their place."""
        return () if self.job.settings.active_callbacks else tuple(sample_output(self.module.model))

    def _end_step(self, trainer: pl.Trainer) -> None:
        settings, step = self.job.settings, self.module.global_step
        if self._row:
            for logger in {*trainer.loggers, self.metrics}:  # fast_dev_run takes the Trainer's loggers away
                logger.log_metrics(self._row, step)
            self.metrics.save()
            self._timed_from = step, time.perf_counter()
        if step in settings.snapshots:
            self._finite_totals()
            if self.outputs:
                self.outputs.files.save_weights(step, self._weights())
        interrupted = self._told_to_stop() or self._out_of_time
        if interrupted or trainer.should_stop or self._save_is_due(trainer):
            self._save(trainer)
        if self.outputs:
            self.outputs.display.advance(step, self._row)
        if interrupted and not self.finished:
            raise Interrupted  # `trainer.should_stop` would add a validation to the run

    def _save_is_due(self, trainer: pl.Trainer) -> bool:
        if every := self.job.settings.checkpoint_every:
            return self.module.global_step % every == 0
        # Rank zero's clock decides, at a row of metrics: there all have just waited for their devices.
        late = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        return bool(self._row) and trainer.strategy.broadcast(late)

    def _told_to_stop(self) -> bool:
        """Whether any rank has had a signal. All must stop at the same step."""
        if self.module.trainer.world_size > 1:
            self._host_group = self._host_group or distributed.new_group(backend="gloo")  # so that no GPU waits
            highest = torch.tensor(self.stop.signal)
            distributed.all_reduce(highest, distributed.ReduceOp.MAX, self._host_group)
            self.stop.signal = self.stop.signal or int(highest)
            return bool(highest)
        return bool(self.stop.signal)

    def _training_row(self) -> MetricsRow:
        """The means since the row before."""
        settings, step = self.job.settings, self.module.global_step
        loss, norm, steps, steps_with_norm = self._finite_totals().tolist()
        self.module.totals.zero_()
        tokens_per_step = settings.batch_size * settings.model.context
        speed = (step - self._timed_from[0]) * tokens_per_step / (time.perf_counter() - self._timed_from[1])
        row = {
            "step": step,
            "tokens": step * tokens_per_step,
            "train_loss": loss / steps,
            "learning_rate": float(self.module.last_learning_rate),
            "tokens_per_second": round(speed, 1),
        }
        if steps_with_norm:
            row["grad_norm"] = norm / steps_with_norm
        if self.outputs:
            row["mfu"] = round(speed / self.outputs.tokens_per_second_at_peak, 4)
        return row

    def _save(self, trainer: pl.Trainer) -> None:
        self._totals = self._finite_totals()
        if not torch.stack([weight.isfinite().all() for weight in self.module.parameters()]).all():
            raise self._diverged("size of the weights")
        if self.outputs:
            self.outputs.files.save_best()  # first: a run that resumes from here will not pass that step again
        trainer.save_checkpoint(self.job.folder / RESUME_FILE, weights_only=False)
        self._totals = None
        if self.outputs:
            self.outputs.files.publish(self._weights(), self.metrics.rows, trainer.should_stop)
        self.saved_step, self.finished = self.module.global_step, trainer.should_stop
        self._saved_at = time.monotonic()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._totals is not None:
            checkpoint |= RunState(
                identity=self.job.identity,
                step=self.module.global_step,
                finished=trainer.should_stop,
                totals=self._totals,
                rows=self.metrics.rows,
                sample=self._validated.sample if self._validated and trainer.should_stop else self._live_sample(),
            )
            if trainer.should_stop and self._validated:  # no step follows, and lost weights are restored from here
                checkpoint["state_dict"] = {f"model.{name}": t for name, t in self._validated.tensors.items()}

    def _finite_totals(self) -> torch.Tensor:
        """The module's totals, averaged over the ranks. Nothing is logged or saved without this check."""
        totals = self.module.trainer.strategy.reduce(self.module.totals.clone(), reduce_op="mean").cpu()
        # A loss scale that has fallen below 1 means that every step overflows, and is skipped.
        if not totals.isfinite().all() or (self.module.scaler and self.module.scaler.get_scale() < 1):
            raise self._diverged("training loss or its gradient")
        return totals

    def _diverged(self, what: str) -> Diverged:
        kept = f"last.safetensors keeps the weights of step {self.saved_step}"
        return Diverged(
            f"The {what} was no longer finite at step {self.module.global_step}, so the run has stopped; "
            f"{kept if self.saved_step else 'no weights had been saved yet'}. "
            "Lower optim.lr or raise optim.warmup_steps."
        )
