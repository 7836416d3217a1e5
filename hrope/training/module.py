"""The LightningModule: a training step, validation, and the optimiser with its schedule."""

import logging
import math
from dataclasses import asdict
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from data_modules.datamodule import Batch, BatchPlan, CorpusDataModule
from data_modules.tasks.batches import TaskBatch
from hrope.config import ModelSettings, OptimSettings
from hrope.core.devices import widest_float
from hrope.core.errors import HropeError
from hrope.core.plugins import not_allowed
from hrope.core.seeds import derive_seed
from hrope.model.build import build_model
from hrope.model.cost import training_bytes
from hrope.model.decoder import Decoder
from hrope.training.hardware import fits_in_memory
from hrope.training.optimizer import Schedule, build_optimizer

log = logging.getLogger("hrope")


class LanguageModel(pl.LightningModule):
    """Trains a `Transformer`, or a graft, on the batches of a `CorpusDataModule`. `hrope.build` makes both.

    It logs `train_loss` and `grad_norm` at each step, and `val_loss`, `val_perplexity` and `val_bits_per_byte`
    at each validation; on a task, `val_accuracy` and `val_exact_match` in place of the last. `load_from_checkpoint`
    passes the first three arguments as plain dicts.

    Args:
        model: the transformer, which stays at hand as `self.model`.
        optim: the optimiser and its schedule.
        plan: gives the seed of the dropout, and the steps that the schedule spans.
        compiled: whether training steps use `torch.compile`. "auto" tries it on CUDA.
        recompute: whether to compute activations again in the backward pass. "auto" does if they would not fit.
        totals: the running sums of a run that is resumed.
        allow_code: whether `load_from_checkpoint` may import an encoding from outside hrope.

    >>> module, data = hrope.build("corpus=text", f"corpus.path={texts}", "scale=tiny", "steps=2")
    >>> pl.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False).fit(module, data)
    >>> hrope.LanguageModel.load_from_checkpoint(module.trainer.checkpoint_callback.best_model_path).plan.steps
    2
    """

    # Since the last row of metrics: the summed loss, the summed gradient norm, and the steps in each sum.
    totals: Tensor

    def __init__(
        self,
        model: Decoder | dict[str, Any],
        optim: OptimSettings | dict[str, Any],
        plan: BatchPlan | dict[str, int],
        compiled: bool | Literal["auto"] = False,
        recompute: bool | Literal["auto"] = False,
        totals: Tensor | None = None,
        allow_code: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(plan, dict):  # checkpoints of format 2 also hold a first_step of 0
            plan = BatchPlan(**{key: value for key, value in plan.items() if key != "first_step"})
        if isinstance(model, dict):
            settings = ModelSettings(**model["settings"])
            if settings.outside_encoding and not allow_code:
                raise not_allowed("This checkpoint", settings.outside_encoding)
            model = build_model(settings, model["vocab_size"], model["auto_bases"], plan.seed)
        self.model, self.optim = model, OptimSettings.model_validate(optim)
        self.plan, self.compiled, self.recompute = plan, compiled, recompute
        self._is_first_batch = True
        self.totals = torch.zeros(4) if totals is None else totals.clone()
        self.last_learning_rate = 0.0
        self.last_validation: dict[str, float] = {}  # what was logged, but in double precision
        # hrope's own jobs turn this off, and report means instead: a bar would wait for the GPU at every step.
        self.reports_itself = True
        shape = {
            "settings": model.settings.model_dump(mode="json"),
            "vocab_size": model.vocab_size,
            "auto_bases": model.auto_bases,
        }
        self.save_hyperparameters({"model": shape, "optim": self.optim.model_dump(), "plan": asdict(self.plan)})

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """What scales the loss under `16-mixed`, so that small gradients survive."""
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def forward(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Logits [batch, time, vocab]."""
        return self.model(tokens, coords)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = build_optimizer(self.model, self.optim)
        schedule = Schedule(optimizer, self.optim, self.plan.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        self.totals = self.totals.to(self.device)
        self._is_first_batch = True

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        accumulation = self.trainer.accumulate_grad_batches
        loss_of = self._first_loss if self._is_first_batch else self._loss
        loss = loss_of(batch, batch_index % accumulation)
        self.totals[0] += loss.detach() / accumulation
        self._log("train_loss", loss, on_bar=True)
        return loss

    def _loss(self, batch: Batch, micro_step: int) -> Tensor:
        if self.model.settings.dropout or self.model.settings.encoding:  # an encoding may draw random numbers too
            rank = self.global_rank or self.plan.rank
            torch.manual_seed(derive_seed(self.plan.seed, "dropout", self.global_step, micro_step, rank))
        targets = batch.mean_answers if isinstance(batch, TaskBatch) else batch.targets.numel()
        return self.model.loss(*batch[:3]) / targets

    def _first_loss(self, batch: Batch, micro_step: int) -> Tensor:
        """Settles how to compute. Only a real step shows whether a machine can compile: it may lack Triton."""
        self._is_first_batch = False
        if self.recompute:
            vocab_size, precision = self.model.vocab_size, str(self.trainer.precision)
            size = training_bytes(self.model.settings, vocab_size, len(batch.tokens), precision)
            self.model.activation_checkpointing = self.recompute is True or not fits_in_memory(size, self.device)
        if not self.compiled or (self.compiled == "auto" and self.device.type != "cuda"):
            return self._loss(batch, micro_step)
        try:
            self.model.compile_training()
            return self._loss(batch, micro_step)
        except Exception as error:  # the compiler's errors share no base class
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        self.model.compile_training(False)
        loss = self._loss(batch, micro_step)  # a fault that is not the compiler's is raised again here
        if self.compiled is True:
            raise HropeError(f"torch.compile failed ({cause}). Set compile=false to train without it.")
        self.compiled = False
        log.warning("torch.compile failed (%s). Training eagerly, which is slower.", cause)
        return loss

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip at `optim.clip`, or as the Trainer says if it has a `gradient_clip_val`."""
        if self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self.scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimiser, which comes too late
        limit = (self.optim.clip if gradient_clip_val is None else gradient_clip_val) or math.inf
        by_value = gradient_clip_algorithm == "value"
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), math.inf if by_value else limit)
        if by_value:
            torch.nn.utils.clip_grad_value_(self.parameters(), limit)
        self._log("grad_norm", norm)
        self.last_learning_rate = optimizer.param_groups[0]["lr"]
        # The scaler skips a step whose gradient overflows, and lowers its scale. That is no divergence.
        self.totals[1] += norm.nan_to_num(0, 0) if self.scaler else norm
        self.totals[2] += 1
        self.totals[3] += norm.isfinite()

    def on_validation_epoch_start(self) -> None:
        self._validation_sums, self._right, self._solved = self.no_sums(), self.no_sums(), self.no_sums()

    def validation_step(self, batch: Batch | TaskBatch, batch_index: int) -> None:
        counted = batch.targets >= 0
        self._validation_sums += torch.stack([self.model.loss(*batch[:3]).to(self._validation_sums), counted.sum()])
        if isinstance(batch, TaskBatch):
            right, answers = (self(batch.tokens, batch.coords).argmax(dim=-1) == batch.targets).sum(1), counted.sum(1)
            self._right += torch.stack([right.sum(), answers.sum()])
            self._solved += torch.stack([((right == answers) & (answers > 0)).sum(), (answers > 0).sum()])

    def on_validation_epoch_end(self) -> None:
        total, count = self.over_ranks(self._validation_sums)
        values = {"val_loss": total / count, "val_perplexity": math.exp(min(total / count, 700))}
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, CorpusDataModule) and (size := data.bytes_of_validation(count)):
            values["val_bits_per_byte"] = total / math.log(2) / size
        for name, sums in (("val_accuracy", self._right), ("val_exact_match", self._solved)):
            right, asked = self.over_ranks(sums)
            values |= {name: right / asked} if asked else {}
        for axis, frequencies in self.model.encoding().frequencies().items():
            if axis in self.model.settings.axes and self.model.settings.axes[axis].learnable:
                values |= {f"frequency/{axis}/{k}": value for k, value in enumerate(frequencies.tolist())}
        self.last_validation = values
        for name, value in values.items():
            self._log(name, torch.tensor(value), on_bar=name == "val_loss")

    def no_sums(self) -> Tensor:
        """Zeros for a sum over a validation, such as its loss, and for the number of its terms."""
        return torch.zeros(2, dtype=widest_float(self.device), device=self.device)

    def over_ranks(self, sums: Tensor) -> tuple[float, int]:
        """A sum and the number of its terms, added up over all ranks."""
        total, count = self.trainer.strategy.reduce(sums, reduce_op="sum").tolist()
        return total, round(count)

    def _log(self, name: str, value: Tensor, on_bar: bool = False) -> None:
        to_loggers = None if self.reports_itself else False  # None: if the Trainer has any
        self.log(name, value, prog_bar=on_bar and self.reports_itself, logger=to_loggers, batch_size=1)
