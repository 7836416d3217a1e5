"""The callback that makes a Lightning fit into a run: after each step it may log a row, save, or stop.

The weights that are saved are the weights that were validated. A callback can swap in other weights for a validation,
as weight averaging does. A callback can also change the model in ways that no weights file holds, which would make
every later measurement wrong; so each validation is then repeated on a newly built model.
"""

import math
import time
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, Timer, WeightAveraging
from torch import Tensor, distributed

from hrope.core.devices import widest_float
from hrope.core.errors import HropeError, log, one_line
from hrope.core.processes import Interrupted, StopRequest
from hrope.model.graft import build_model
from hrope.runs.differences import in_short
from hrope.runs.folder import Manifest, RunFolder
from hrope.runs.run import Run
from hrope.runs.weights import CHANGED_MODEL_ADVICE, Weights, sample_output
from hrope.training.loggers import MetricsFile, MetricsRow, ProgressDisplay
from hrope.training.module import LanguageModel
from hrope.training.plan import Outcome

_SECONDS_BETWEEN_SAVES = 300  # where `checkpoint_every` names no steps
_TOLERANCE = 1e-4  # nats a token, between two validations with the same kernels


def weights_in(checkpoint: dict[str, Any]) -> Weights:
    tensors = {name.removeprefix("model."): weight for name, weight in checkpoint["state_dict"].items()}
    return Weights(tensors, checkpoint["step"], checkpoint.get("sample", []))


class Recorder(Checkpoint):
    """Every rank has a Recorder and keeps the manifest up to date, but only rank zero `writes`.

    Lightning calls a `Checkpoint` after the other callbacks, so the Recorder saves their state and sees them stop.
    """

    display: ProgressDisplay
    tokens_per_second_at_peak = math.inf
    _is_ending = False  # whether a callback has asked to end the run, which waits for the end of the step
    _is_out_of_time = False  # whether trainer.max_time has passed, which only interrupts the run
    _validated: Weights | None = None  # set from a validation until the end of its step
    _unsaved_best: Weights | None = None  # early in a run every validation is the best so far, so saving waits
    _host_group: Any = None

    def __init__(
        self, files: RunFolder, manifest: Manifest, module: LanguageModel, rows: list[MetricsRow], writes: bool
    ) -> None:
        """`rows` are the metrics up to the checkpoint that the job resumes from."""
        self.files = files
        self.manifest = manifest
        self.settings = settings = manifest.config
        self.module = module
        self.metrics = MetricsFile(files.metrics_file if writes else None, rows)
        self.writes = writes
        self.stop = StopRequest(can_break_off=True)
        self._row: MetricsRow = {}  # of the current step; empty if that step logs nothing
        self._run_state: dict[str, Any] = {}  # what joins resume.pt, while that file is being saved
        self._saved_at = time.monotonic()
        # The user's code that could change the model, as an error message names it.
        encoding = settings.model.outside_encoding
        suspects = *map(in_short, settings.active_callbacks), settings.optim.target, encoding.name if encoding else None
        self._suspects = " or ".join(filter(None, suspects))

    # Lightning's hooks, in the order of their calls

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step == 0 and 0 in self.settings.snapshots:
            self._save_weights(0, self._weights(trainer))
        self._timed_from = trainer.global_step, time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.should_stop:  # a callback wants to stop, perhaps in the middle of a step
            left = [callback.time_remaining() for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
            has_run_out = any(seconds is not None and seconds <= 0 for seconds in left)
            self._is_out_of_time = trainer.strategy.broadcast(has_run_out)
            self._is_ending |= not self._is_out_of_time
            trainer.should_stop = False
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        trainer.should_stop = self._is_ending or step == self.settings.steps  # Lightning validates before it stops
        validates = trainer.should_stop or step % self.settings.validate_every == 0
        logs = validates or step == 1 or step % self.settings.log_every == 0
        self._row = self._training_row(trainer) if logs else {}
        if not validates:
            self._end_step(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """During a validation the model is in eval mode, and any averaged weights are swapped in."""
        if self._validated or trainer.sanity_checking or not (self.writes or self._suspects):
            return
        model = self.module.model
        if self.writes and self.settings.probe_documents and not self.settings.task:
            from hrope.analyses.well.fits import probe_well  # here, since the analyses take a second to import

            run = Run(self.files.path, device=str(self.module.device), allow_code=True)
            run.model = model
            self._row |= probe_well(run)
        tensors = {name: weight.to("cpu", copy=True) for name, weight in model.state_dict().items()}
        self._validated = Weights(tensors, trainer.global_step, sample_output(model))

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._row |= self.module.last_validation
        loss = self._row["val_loss"]
        if not math.isfinite(loss):
            raise self._diverged("validation loss")
        if self._validated and self._suspects:
            self._check_reproducible(trainer, self._validated, loss)
        if all(loss < row["val_loss"] for row in self._validation_rows()):
            self._unsaved_best = self._validated
        self._end_step(trainer)
        self._validated = None

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint |= self._run_state

    # The end of a step

    def _end_step(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if self._row:
            for logger in trainer.loggers:
                logger.log_metrics(self._row, step)
            self.metrics.save()
            self._timed_from = step, time.perf_counter()
        if step in self.settings.snapshots:
            self._finite_totals(trainer)
            self._save_weights(step, self._weights(trainer))
        is_interrupted = self._has_signal(trainer) or self._is_out_of_time
        if is_interrupted or trainer.should_stop or self._save_is_due(trainer):
            self._save(trainer)
        if self.writes:
            self.display.show(step, self._row)
        if is_interrupted and not trainer.should_stop:
            raise Interrupted  # setting `trainer.should_stop` would add a validation to the run

    def _training_row(self, trainer: Trainer) -> MetricsRow:
        """Return the means since the row before."""
        loss, norm, steps, steps_with_norm = self._finite_totals(trainer).tolist()
        self.module.totals.zero_()
        step = trainer.global_step
        first_step, started = self._timed_from
        tokens_per_step = self.settings.batch_size * self.settings.model.context
        speed = (step - first_step) * tokens_per_step / (time.perf_counter() - started)
        row = {
            "step": step,
            "tokens": step * tokens_per_step,
            "train_loss": loss / steps,
            "learning_rate": float(self.module.last_learning_rate),
            "tokens_per_second": round(speed, 1),
            "mfu": round(speed / self.tokens_per_second_at_peak, 4),
        }
        if steps_with_norm:
            row["grad_norm"] = norm / steps_with_norm
        for name, (total, count) in self._logged_sums(trainer).items():
            row[name] = float(total / count)
        self.module.logged = {}
        return row

    def _logged_sums(self, trainer: Trainer) -> dict[str, Tensor]:
        """Return the module's `logged`, averaged over the ranks. A rank may lack a name that another has logged."""
        own = {name: sums.cpu() for name, sums in self.module.logged.items()}
        if trainer.world_size == 1 or not self.settings.model.encoding:
            return own
        ranks = [own] * trainer.world_size
        distributed.all_gather_object(ranks, own)
        means: dict[str, Tensor] = {}
        for logged in ranks:
            for name, sums in logged.items():
                means[name] = means.get(name, 0) + sums / len(ranks)
        return means

    def _validation_rows(self) -> list[MetricsRow]:
        return [row for row in self.metrics.rows if "val_loss" in row]

    def _has_signal(self, trainer: Trainer) -> bool:
        """Whether any rank has had a signal to stop. All ranks must stop at the same step."""
        if trainer.world_size == 1:
            return bool(self.stop.signal)
        self._host_group = self._host_group or distributed.new_group(backend="gloo")  # so that no GPU waits
        highest = torch.tensor(self.stop.signal)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX, self._host_group)
        self.stop.signal = self.stop.signal or int(highest)
        return bool(highest)

    # Saving

    def _save_is_due(self, trainer: Trainer) -> bool:
        if every := self.settings.checkpoint_every:
            return trainer.global_step % every == 0
        # Rank zero's clock decides, at a row of metrics, where all ranks have just waited for their devices.
        is_late = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        return bool(self._row) and trainer.strategy.broadcast(is_late)

    def _weights(self, trainer: Trainer) -> Weights:
        """Return the weights that stand for this step: the validated ones, else any running average, else the live."""
        if self._validated:
            return self._validated
        checkpoint: dict[str, Any] = {"state_dict": self.module.state_dict(), "step": trainer.global_step}
        if not self.settings.active_callbacks:  # a callback may save other weights than the live ones
            checkpoint["sample"] = sample_output(self.module.model)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
                callback.on_save_checkpoint(trainer, self.module, checkpoint)
        return weights_in(checkpoint)

    def _save(self, trainer: Trainer) -> None:
        """Write resume.pt, which is Lightning's checkpoint with the run's state added, and then `publish`."""
        totals = self._finite_totals(trainer)
        if not torch.stack([weight.isfinite().all() for weight in self.module.parameters()]).all():
            raise self._diverged("size of the weights")
        self._save_best()  # first, since a run that resumes from here will not pass the best step again
        weights = self._weights(trainer)
        self._run_state = {
            "identity": self.manifest.identity,
            "step": weights.step,
            "finished": trainer.should_stop,  # at the last step, or where a callback such as EarlyStopping ends the run
            "totals": totals,
            "logged": self._logged_sums(trainer),
            "rows": self.metrics.rows,
            "sample": weights.sample,  # of the weights in `state_dict`
        }
        if trainer.should_stop:  # no step follows, and lost weights are restored from here
            self._run_state["state_dict"] = {f"model.{name}": weight for name, weight in weights.tensors.items()}
        elif self.settings.active_callbacks:  # `state_dict` may hold other weights than the validated ones
            self._run_state["sample"] = []
        trainer.save_checkpoint(self.files.resume_file, weights_only=False)
        self._run_state = {}
        self.publish(weights, trainer.should_stop)
        self._saved_at = time.monotonic()

    def publish(self, weights: Weights, is_finished: bool) -> None:
        """Bring the last weights and the manifest up to a saved checkpoint. The manifest is written last."""
        self._save_weights("last", weights)
        manifest = self.manifest
        manifest.step = weights.step
        if rows := self._validation_rows():
            best = min(rows, key=lambda row: row["val_loss"])
            manifest.best_step = int(best["step"])
            manifest.best_validation_loss = best["val_loss"]
            manifest.last_validation_loss = rows[-1]["val_loss"]
            manifest.last_validation_accuracy = rows[-1].get("val_accuracy")
        if is_finished:
            manifest.status = "finished"
        if self.writes:
            self.files.write_manifest(manifest)

    def close(self, outcome: Outcome) -> None:
        """Remark on a finished run, or say in the manifest why the run stopped short."""
        manifest = self.manifest
        if manifest.status == "finished":
            if manifest.step < self.settings.steps:
                log.info(f"A callback ended the run at step {manifest.step} of {self.settings.steps}.")
            if warning := manifest.overfitting():
                log.warning(f"{self.files.path.name}: {warning}")
            return
        manifest.status = outcome.status  # type: ignore[assignment]
        if outcome.status == "failed":
            manifest.error = outcome.detail
        with suppress(HropeError):  # on a full disk, the first error is the one to report
            self.files.write_manifest(manifest)
            self._save_best()

    def _save_best(self) -> None:
        if self._unsaved_best:
            self._save_weights("best", self._unsaved_best)
            self._unsaved_best = None

    def _save_weights(self, checkpoint: str | int, weights: Weights) -> None:
        if self.writes:
            weights.save(self.files.weights_file(checkpoint), self.manifest.identity)

    # The checks that stop a run

    def _finite_totals(self, trainer: Trainer) -> Tensor:
        """Return the module's totals, averaged over the ranks. Nothing is logged or saved without this check."""
        totals = trainer.strategy.reduce(self.module.totals.clone(), reduce_op="mean").cpu()
        scaler = self.module.scaler
        # A loss scale that has fallen below 1 means that every step overflows, and is skipped.
        if not totals.isfinite().all() or (scaler and scaler.get_scale() < 1):
            raise self._diverged("training loss or its gradient")
        return totals

    def _diverged(self, what: str) -> HropeError:
        """Note a divergence in the manifest, and return the error that stops the run."""
        self.manifest.has_diverged = True
        saved = self.manifest.step
        kept = f"last.safetensors keeps the weights of step {saved}" if saved else "no weights had been saved yet"
        return HropeError(
            f"The {what} was no longer finite at step {self.module.global_step}, so the run has stopped; {kept}. "
            "Lower optim.lr or raise optim.warmup_steps."
        )

    def _check_reproducible(self, trainer: Trainer, weights: Weights, recorded: float) -> None:
        """Repeat the last validation with a newly built model that has `weights`. Every rank must call this."""
        trained = self.module.model
        device = self.module.device
        model = build_model(trained.settings, trained.vocab_size, trained.auto_bases, self.settings.seed)
        try:
            model.load_state_dict(weights.tensors)
        except RuntimeError as error:
            raise self._changed(f"its weights no longer fit it: {one_line(error)}") from error
        model.to(device).eval()
        sums = torch.zeros(2, dtype=widest_float(device), device=device)
        for batch in islice(trainer.datamodule.val_dataloader(), int(trainer.num_val_batches[0])):  # type: ignore[attr-defined]
            with torch.no_grad(), trainer.precision_plugin.forward_context():
                sums[0] += model.loss(*(tensor.to(device) for tensor in batch[:3]))
            sums[1] += (batch.targets >= 0).sum()
        loss, targets = trainer.strategy.reduce(sums, reduce_op="sum").tolist()
        if not abs(loss / targets - recorded) <= _TOLERANCE:  # in this form, a NaN fails too
            raise self._changed(f"its validation loss is {recorded:.4f}, but reloaded it is {loss / targets:.4f}")

    def _changed(self, evidence: str) -> HropeError:
        return HropeError(
            f"The run has stopped, because {self._suspects} changed the model: {evidence}. {CHANGED_MODEL_ADVICE}"
        )
