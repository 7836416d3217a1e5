"""The callback that decides, after each step, whether to log, validate, save or stop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import pytorch_lightning as pl
import torch

from data_modules.base import HropeError
from data_modules.datamodule import CorpusDataModule
from hrope.config import TrainSettings
from hrope.runs.tracking import Tracker
from hrope.training.checkpoint import Checkpoint, Row
from hrope.training.module import LanguageModel, learning_rate
from hrope.training.progress import ProgressDisplay
from hrope.training.records import Records
from hrope.training.stopping import StopRequest


@dataclass
class Outputs:
    """Only the first process of a job has these."""

    records: Records
    tracker: Tracker
    display: ProgressDisplay
    probe: Callable[[], Row]
    tokens_per_second_at_peak: float


class Monitor(pl.Callback):
    def __init__(
        self, settings: TrainSettings, data: CorpusDataModule, stop: StopRequest, outputs: Outputs | None
    ) -> None:
        self.settings, self.data, self.stop, self.outputs = settings, data, stop, outputs
        self._saved_step = self._timed_step = data.plan.first_step
        self._timed_from = 0.0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.stop.listen()
        module = cast(LanguageModel, pl_module)
        if self.outputs and module.step == 0 and 0 in self.settings.snapshots:
            self.outputs.records.save_weights(module.model, 0, 0)
        self._timed_from = time.perf_counter()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % self.data.plan.accumulation:
            return
        module, settings = cast(LanguageModel, pl_module), self.settings
        step = module.step
        validate = step == settings.steps or step % settings.validate_every == 0
        if validate or step == 1 or step % settings.log_every == 0:
            self._record(module, validate)
        if step in settings.snapshots:
            self._finite_totals(module)
            if self.outputs:
                self.outputs.records.save_weights(module.model, step, step)
        stopping = self.stop.agreed()
        if stopping or step == settings.steps or step % settings.checkpoint_every == 0:
            self._save(module)
        if self.outputs:
            self.outputs.display.advance(step)
        trainer.should_stop |= stopping

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        module = cast(LanguageModel, pl_module)
        if module.step != self._saved_step:  # Lightning itself stopped, as it does for trainer.max_time
            self._save(module)

    def _finite_totals(self, module: LanguageModel) -> torch.Tensor:
        """The totals, averaged over the processes. Nothing is logged or saved without this check."""
        totals = module.trainer.strategy.reduce(module.totals.clone(), reduce_op="mean").cpu()
        if not totals.isfinite().all():
            raise self._diverged("training loss or its gradient", module.step)
        return totals

    def _diverged(self, what: str, step: int) -> HropeError:
        kept = f"last.safetensors keeps the weights of step {self._saved_step}"
        return HropeError(
            f"The {what} was no longer finite at step {step}, so the run has stopped; "
            f"{kept if self._saved_step else 'no weights had been saved yet'}. "
            "Lower optim.lr or raise optim.warmup_steps."
        )

    def _record(self, module: LanguageModel, validate: bool) -> None:
        settings, step = self.settings, module.step
        loss, grad_norm, count = self._finite_totals(module).tolist()
        module.totals.zero_()
        tokens_per_step = settings.batch_size * settings.model.context
        speed = (step - self._timed_step) * tokens_per_step / (time.perf_counter() - self._timed_from)
        row = {
            "step": step,
            "tokens": step * tokens_per_step,
            "train_loss": loss / count,
            "learning_rate": learning_rate(step, settings.steps, settings.optim),
            "grad_norm": grad_norm / count,
            "tokens_per_second": round(speed, 1),
        }
        if validate:
            row |= self._validate(module)
        if self.outputs:
            row["mfu"] = round(speed / self.outputs.tokens_per_second_at_peak, 4)
            row |= self.outputs.probe() if validate else {}
            self.outputs.records.add(row, module.model)
            self.outputs.tracker.log(row)
            self.outputs.display.show(row)
        self._timed_step, self._timed_from = step, time.perf_counter()

    def _validate(self, module: LanguageModel) -> Row:
        total, count = module.validation_totals(self.data.validation_batches())
        if not math.isfinite(total):
            raise self._diverged("validation loss", module.step)
        row = {
            "val_loss": total / count,
            "val_perplexity": math.exp(min(total / count, 700)),
            "val_bits_per_byte": total / math.log(2) / max(1, self.data.validation_bytes),
        }
        for axis, frequencies in module.model.positions.frequencies().items():
            if self.settings.model.axes[axis].learnable:
                row |= {f"frequency/{axis}/{k}": value for k, value in enumerate(frequencies.tolist())}
        return row

    def _save(self, module: LanguageModel) -> None:
        totals = self._finite_totals(module)
        if not torch.stack([weight.isfinite().all() for weight in module.parameters()]).all():
            raise self._diverged("size of the weights", module.step)
        if self.outputs:
            records = self.outputs.records
            checkpoint = Checkpoint(
                identity=records.manifest.identity,
                step=module.step,
                model=module.model.state_dict(),
                optimizer=module.trainer.optimizers[0].state_dict(),
                totals=totals,
                rows=records.rows,
            )
            records.save(module.model, checkpoint)
        self._saved_step = module.step
