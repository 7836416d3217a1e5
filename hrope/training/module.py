"""The LightningModule: a training step, a validation, and the optimiser with its schedule."""

import math
from dataclasses import asdict
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn.functional import cross_entropy

from data_modules.datamodule import Batch, BatchPlan, CorpusDataModule, TaskBatch
from hrope.config import ModelSettings, OptimSettings
from hrope.core.devices import widest_float
from hrope.core.errors import HropeError, log, one_line
from hrope.core.plugins import not_allowed
from hrope.core.seeds import derive_seed
from hrope.encodings.auxiliary import ADDED_LOSS, collecting
from hrope.evaluation.cost import training_bytes
from hrope.model.graft import build_model
from hrope.model.transformer import Transformer
from hrope.training.hardware import fits_in_memory
from hrope.training.loggers import COLUMNS
from hrope.training.optimizer import Schedule, build_optimizer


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
        allow_code: whether `load_from_checkpoint` may import an encoding from outside hrope.

    >>> module, data = hrope.build("corpus=text", f"corpus.path={texts}", "scale=tiny", "steps=2")
    >>> pl.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False).fit(module, data)
    >>> hrope.LanguageModel.load_from_checkpoint(module.trainer.checkpoint_callback.best_model_path).plan.steps
    2
    """

    last_learning_rate = 0.0
    # hrope's own jobs turn this off and report means, because a progress bar would wait for the GPU at every step.
    reports_itself = True
    is_monitored = True  # whether a callback may read the logged values. Logging takes 3% of a small step

    def __init__(
        self,
        model: Transformer | dict[str, Any],
        optim: OptimSettings | dict[str, Any],
        plan: BatchPlan | dict[str, int],
        compiled: bool | Literal["auto"] = False,
        recompute: bool | Literal["auto"] = False,
        allow_code: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(plan, dict):
            plan.pop("first_step", None)  # format 2 stored it, always as 0
            plan = BatchPlan(**plan)
        if isinstance(model, dict):
            settings = ModelSettings(**model["settings"])
            if settings.outside_encoding and not allow_code:
                raise not_allowed("This checkpoint", settings.outside_encoding)
            model = build_model(settings, model["vocab_size"], model["auto_bases"], plan.seed)
        self.model = model
        self.optim = OptimSettings.model_validate(optim)
        self.plan = plan
        self.compiled = compiled
        self.recompute = recompute
        # Since the last row of metrics: the summed loss, the summed gradient norm, and the steps in each sum.
        self.totals = torch.zeros(4)
        self.logged: dict[str, Tensor] = {}  # likewise, the sum and the count of each value that the encoding logs
        shape = {
            "settings": model.settings.model_dump(mode="json"),
            "vocab_size": model.vocab_size,
            "auto_bases": model.auto_bases,
        }
        self.save_hyperparameters({"model": shape, "optim": self.optim.model_dump(), "plan": asdict(plan)})

    def forward(self, tokens: Tensor, coords: Tensor) -> Tensor:
        """Return the logits [batch, time, vocab]."""
        return self.model(tokens, coords)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = build_optimizer(self.model, self.optim)
        schedule = Schedule(optimizer, self.optim, self.plan.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    # Training

    def on_train_start(self) -> None:
        self.totals = self.totals.to(self.device)
        self.logged = {name: sums.to(self.device, copy=True) for name, sums in self.logged.items()}
        self._is_first_batch = True

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        accumulation = self.trainer.accumulate_grad_batches
        loss_of = self._first_loss if self._is_first_batch else self._loss
        loss, values = loss_of(batch, batch_index % accumulation)
        self.totals[0] += loss.detach() / accumulation
        self._log("train_loss", loss)
        for name, value in values.items():
            if name in COLUMNS or name == "epoch" or name.startswith("val_"):
                raise HropeError(f"The encoding logs '{name}', a name that hrope uses itself. Choose another.")
            sums = self.logged.setdefault(name, self.totals.new_zeros(2))
            sums[0] += value.detach()
            sums[1] += 1
            self._log(name, value)
        return loss + values[ADDED_LOSS] if ADDED_LOSS in values else loss

    def _loss(self, batch: Batch, micro_step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean loss of a micro-batch, and the encoding's added loss and logged values."""
        if self.model.settings.dropout or self.model.settings.encoding:  # an encoding may draw random numbers too
            rank = self.global_rank or self.plan.rank
            torch.manual_seed(derive_seed(self.plan.seed, "dropout", self.global_step, micro_step, rank))
        count = batch.mean_answers if isinstance(batch, TaskBatch) else batch.targets.numel()
        with collecting() as collector:
            loss = self.model.loss(batch.tokens, batch.coords, batch.targets)
        return loss / count, collector.values()

    def _first_loss(self, batch: Batch, micro_step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Take the first micro-batch's loss, and decide on activation checkpointing and torch.compile.

        Only a real step shows whether a machine can compile, since it may lack Triton or a C compiler.
        """
        self._is_first_batch = False
        model = self.model
        if self.recompute:
            size = training_bytes(model.settings, model.vocab_size, len(batch.tokens), str(self.trainer.precision))
            model.activation_checkpointing = self.recompute is True or not fits_in_memory(size, self.device)
        if not self.compiled or (self.compiled == "auto" and not self.on_gpu):
            return self._loss(batch, micro_step)
        try:
            model.compile_training()
            return self._loss(batch, micro_step)
        except Exception as error:  # the compiler's errors share no base class
            cause = f"{type(error).__name__}: {one_line(error)}"
        model.compile_training(False)
        result = self._loss(batch, micro_step)  # a fault that is not the compiler's is raised again here
        if self.compiled is True:
            raise HropeError(f"torch.compile failed ({cause}). Set compile=false to train without it.")
        self.compiled = False
        log.warning(f"torch.compile failed ({cause}). Training eagerly, which is slower.")
        return result

    @property
    def scaler(self) -> torch.GradScaler | None:
        """What scales the loss under `16-mixed`, so that small gradients survive."""
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip at `optim.clip`, or as the Trainer says if it has a `gradient_clip_val`."""
        # Lightning leaves the unscaling to a fused optimiser, which comes too late. torch marks those by this name.
        if self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self.scaler.unscale_(optimizer)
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

    # Validation

    def on_validation_epoch_start(self) -> None:
        # The summed loss and the number of targets; on a task also the right answers, solved examples and examples.
        self._sums = torch.zeros(5, dtype=widest_float(self.device), device=self.device)

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        targets = (batch.targets >= 0).sum(1)  # [batch]
        self._sums[1] += targets.sum()
        if not isinstance(batch, TaskBatch):
            self._sums[0] += self.model.loss(*batch)
        else:
            logits = self(batch.tokens, batch.coords)
            is_answer = batch.targets >= 0
            self._sums[0] += cross_entropy(logits[is_answer].float(), batch.targets[is_answer], reduction="sum")
            right = (logits.argmax(-1) == batch.targets).sum(1)
            is_example = targets > 0  # a rank's last batch may be padding
            self._sums[2:] += torch.stack([right, is_example & (right == targets), is_example]).sum(1)

    def on_validation_epoch_end(self) -> None:
        loss, targets, right, solved, examples = self.trainer.strategy.reduce(self._sums, reduce_op="sum").tolist()
        values = {"val_loss": loss / targets, "val_perplexity": math.exp(min(loss / targets, 700))}
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, CorpusDataModule) and (size := data.bytes_of_validation(round(targets))):
            values["val_bits_per_byte"] = loss / math.log(2) / size
        if examples:
            values["val_accuracy"] = right / targets
            values["val_exact_match"] = solved / examples
        axes = self.model.settings.axes
        for axis, frequencies in self.model.encoding().frequencies().items():
            if axis in axes and axes[axis].learnable:
                values |= {f"frequency/{axis}/{k}": value for k, value in enumerate(frequencies.tolist())}
        self.last_validation = values  # in double precision, unlike the logged values
        for name, value in values.items():
            self._log(name, torch.tensor(value))

    def _log(self, name: str, value: Tensor) -> None:
        """Callbacks can monitor the value. Loggers and the bar get it only if the module `reports_itself`."""
        if not self.is_monitored:
            return
        on_bar = self.reports_itself and name.endswith("_loss")
        to_loggers = None if self.reports_itself else False  # None: if the Trainer has any loggers
        self.log(name, value, prog_bar=on_bar, logger=to_loggers, batch_size=1)
