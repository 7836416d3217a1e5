"""The optimiser and the schedule of its learning rate."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from hrope.config import MuonSettings, OptimSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin, instantiate
from hrope.encodings.interface import Encoding
from hrope.training.muon import Muon


def build_optimizer(model: nn.Module, optim: OptimSettings) -> torch.optim.Optimizer:
    """Fused AdamW, Muon, or the optimiser that `optim._target_` names.

    Only the matrices get weight decay, and those of an encoding only if it asks for it.
    """
    if optim.muon:
        return Muon(_muon_groups(model, optim, optim.muon), optim.muon, optim.betas)
    decayed, others = _by_weight_decay(model)
    groups = [{"params": decayed, "weight_decay": optim.weight_decay}, {"params": others, "weight_decay": 0.0}]
    if optim.target is None:
        return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, fused=True)

    make, arguments = Plugin(_target_=optim.target).load(), instantiate(optim.model_extra)
    if "betas" in inspect.signature(make).parameters or not optim.is_default("betas"):
        arguments["betas"] = optim.betas
    try:
        optimizer = make(groups, lr=optim.lr, **arguments)
    except Exception as error:  # whatever that code raises for arguments that it does not like
        raise HropeError(f"{optim.target} rejects the optim.* settings ({type(error).__name__}: {error}).") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise HropeError(f"optim._target_={optim.target} gives no torch optimiser. Name one, such as torch.optim.SGD.")
    if optim.weight_decay and "weight_decay" not in optimizer.defaults:
        raise HropeError(f"{optim.target} has no weight decay. Set optim.weight_decay=0.")
    return optimizer


def _by_weight_decay(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trained parameters that get weight decay, and those that do not."""
    exempt = {
        p for part in model.modules() if isinstance(part, Encoding) and not part.decays for p in part.parameters()
    }
    trained = [(p, p.ndim >= 2 and p not in exempt) for p in model.parameters() if p.requires_grad]
    return [p for p, decays in trained if decays], [p for p, decays in trained if not decays]


def _muon_groups(model: nn.Module, optim: OptimSettings, muon: MuonSettings) -> list[dict[str, Any]]:
    """The blocks' matrices, then the embedding tables, then all that has no weight decay."""
    layers = (layer for name, layer in model.named_modules() if not name.startswith("positions."))
    linear = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
    decayed, others = _by_weight_decay(model)
    decay, rate = optim.weight_decay, optim.lr * muon.adamw_rate
    return [
        {"params": linear, "lr": optim.lr * muon.rate, "weight_decay": decay, "orthogonal": True},
        {"params": [p for p in decayed if not any(p is own for own in linear)], "lr": rate, "weight_decay": decay},
        {"params": others, "lr": rate, "weight_decay": 0.0},
    ]


def learning_rate(step: int, steps: int, optim: OptimSettings, peak: float | None = None) -> float:
    """The learning rate of the update that completes `step`, counted from 1. Beyond `steps` it stays as it is."""
    peak, step = optim.lr if peak is None else peak, min(step, steps)
    if step <= optim.warmup_steps:
        return peak * step / optim.warmup_steps
    decay_from = optim.warmup_steps + int(optim.stable_fraction * (steps - optim.warmup_steps))
    if optim.schedule == "constant" or step <= decay_from:
        return peak
    done, decay_steps = step - decay_from, steps - decay_from
    left = (1 + math.cos(math.pi * done / decay_steps)) / 2 if optim.schedule == "cosine" else 1 - done / decay_steps
    return peak * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * left)


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """Applies `learning_rate` at every step. Each parameter group's own learning rate is its peak."""

    def __init__(self, optimizer: torch.optim.Optimizer, optim: OptimSettings, steps: int) -> None:
        self.optim, self.steps = optim, steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch + 1  # torch calls a step an epoch
        return [learning_rate(step, self.steps, self.optim, float(peak)) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also sets the learning rates, since a restored optimiser may hold those of the step before."""
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
