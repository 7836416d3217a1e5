"""The LightningModule: the loss of a step, the optimiser and its schedule, and validation."""

import math
from collections.abc import Iterable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from data_modules.base import derive_seed
from data_modules.datamodule import Batch, BatchPlan
from hrope.config import OptimSettings
from hrope.model.transformer import Transformer


def learning_rate(step: int, steps: int, optim: OptimSettings) -> float:
    """For the update that completes `step`, counted from 1: a linear rise, then a cosine."""
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    cosine = (1 + math.cos(math.pi * (step - optim.warmup_steps) / (steps - optim.warmup_steps))) / 2
    return optim.lr * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * cosine)


def build_optimizer(model: Transformer, optim: OptimSettings) -> torch.optim.AdamW:
    """Weight decay is for matrices; norms and learnable frequencies are free of it."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": optim.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, fused=True)


class LanguageModel(pl.LightningModule):
    """Nothing here reads a value back from the device, so that a GPU never waits within a step."""

    totals: Tensor  # since the last row of metrics: summed loss, summed gradient norm, steps

    def __init__(
        self,
        model: Transformer,
        optim: OptimSettings,
        plan: BatchPlan,
        optimizer_state: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        self.model, self.optim, self.plan = model, optim, plan
        self._optimizer_state = optimizer_state
        self.totals = torch.zeros(3)

    @property
    def step(self) -> int:
        """Updates so far, those before a resume included."""
        return self.plan.first_step + self.trainer.global_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = build_optimizer(self.model, self.optim)
        if self._optimizer_state is not None:
            optimizer.load_state_dict(self._optimizer_state)
            self._optimizer_state = None
        return optimizer

    def on_train_start(self) -> None:
        self.totals = self.totals.to(self.device)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        micro_step = batch_index % self.plan.accumulation
        if self.model.settings.dropout:
            torch.manual_seed(derive_seed(self.plan.seed, "dropout", self.step, micro_step, self.plan.rank))
        loss = self.model.loss(*batch) / batch.targets.numel()
        self.totals[0] += loss.detach() / self.plan.accumulation
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.totals[1] += torch.nn.utils.clip_grad_norm_(self.parameters(), self.optim.clip or math.inf)
        self.totals[2] += 1
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(self.step + 1, self.plan.steps, self.optim)

    @torch.no_grad()
    def validation_totals(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """The summed loss and the number of targets, over all processes."""
        self.model.eval()
        totals = torch.zeros(2, dtype=torch.float32 if self.device.type == "mps" else torch.float64, device=self.device)
        for batch in batches:
            tokens, coords, targets = (tensor.to(self.device) for tensor in batch)
            with self.trainer.precision_plugin.forward_context():
                totals[0] += self.model.loss(tokens, coords, targets)
            totals[1] += (targets >= 0).sum()
        self.model.train()
        loss, count = self.trainer.strategy.reduce(totals, reduce_op="sum").tolist()
        return loss, round(count)
