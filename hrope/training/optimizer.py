"""The optimisers, and the schedule of their learning rate."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from hrope.config import OptimSettings
from hrope.core.errors import HropeError, built_from_settings
from hrope.core.plugins import Plugin, instantiate
from hrope.encodings.interface import Encoding

HAS_AMX = torch.cpu.get_capabilities().get("amx_tile", False)  # Intel's matrix unit, which multiplies in bfloat16
_QUINTIC = 3.4445, -4.7750, 2.0315  # applied again and again, it takes a singular value below 1 to between 0.7 and 1.2
_ADAMW_SIZE = 0.2  # the usual root mean square of an update by AdamW (Liu et al. 2025)


def build_optimizer(model: nn.Module, optim: OptimSettings) -> Optimizer:
    """Return fused AdamW, Muon, or the optimiser that `optim._target_` names.

    Only the matrices get weight decay, and an encoding's matrices only if the encoding asks for it.
    """
    encodings = (part for part in model.modules() if isinstance(part, Encoding))
    exempt = {p for encoding in encodings if not encoding.decays for p in encoding.parameters()}
    trained = [p for p in model.parameters() if p.requires_grad]
    decayed = [p for p in trained if p.ndim >= 2 and p not in exempt]
    others = [p for p in trained if p.ndim < 2 or p in exempt]
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": optim.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]

    if muon := optim.muon:
        # The blocks' matrices get a group of their own, in front. The embedding tables stay with AdamW.
        layers = (layer for name, layer in model.named_modules() if not name.startswith("positions."))
        linear = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        groups[0]["params"] = [p for p in decayed if p not in set(linear)]
        blocks = {"params": linear, "lr": optim.lr * muon.rate, "weight_decay": optim.weight_decay}
        defaults = {
            "lr": optim.lr * muon.adamw_rate,
            "momentum": muon.momentum,
            "iterations": muon.iterations,
            "betas": optim.betas,
            "fused": True,
        }
        return Muon([blocks, *groups], defaults)
    if optim.target is None:
        return AdamW(groups, optim.lr, optim.betas, fused=True)

    make = Plugin(_target_=optim.target).load()
    arguments = instantiate(optim.model_extra)
    if "betas" in inspect.signature(make).parameters or not optim.is_default("betas"):
        arguments["betas"] = optim.betas
    with built_from_settings(optim.target):
        optimizer = make(groups, lr=optim.lr, **arguments)
    if not isinstance(optimizer, Optimizer):
        raise HropeError(f"optim._target_={optim.target} gives no torch optimiser. Name one, such as torch.optim.SGD.")
    if optim.weight_decay and "weight_decay" not in optimizer.defaults:
        raise HropeError(f"{optim.target} has no weight decay. Set optim.weight_decay=0.")
    return optimizer


class Muon(Optimizer):
    """Muon (Jordan et al. 2024) for the first parameter group, and torch's AdamW for the other groups.

    Muon is momentum whose update is made orthogonal. torch's own Muon takes only matrices, one at a time, and always
    computes in bfloat16.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        group, *other_groups = self.param_groups

        by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)  # matrices of one shape are batched
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            mean = state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            by_shape[weight.shape][weight] = weight.grad.lerp(mean, group["momentum"])  # Nesterov's look-ahead
        for shape, directions in by_shape.items():
            updates = orthogonalise(torch.stack([*directions.values()]), group["iterations"]).contiguous()
            for weight, update in zip(directions, updates, strict=True):
                weight.add_(update, alpha=-group["lr"] * _ADAMW_SIZE * math.sqrt(max(shape)))

        # AdamW keeps its moments in this optimiser's state, so that one checkpoint holds all of them.
        adamw = AdamW(map(dict, other_groups))
        adamw.state = self.state
        adamw.step()
        return loss


def orthogonalise(matrices: Tensor, iterations: int) -> Tensor:
    """Return matrices [count, rows, columns] with the same singular vectors, and with singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, iterations).mT
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    # bfloat16 is exact enough, but very slow where it has to be emulated.
    on_gpu = x.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    x = x.bfloat16() if on_gpu or (x.is_cpu and HAS_AMX) else x.float()
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def learning_rate(step: int, steps: int, optim: OptimSettings, peak: float) -> float:
    """Return the learning rate of the update that completes `step`, counted from 1. Beyond `steps`, it stays put."""
    step = min(step, steps)
    if step <= optim.warmup_steps:
        return peak * step / optim.warmup_steps
    decay_from = optim.warmup_steps + int(optim.stable_fraction * (steps - optim.warmup_steps))
    if optim.schedule == "constant" or step <= decay_from:
        return peak
    done = step - decay_from
    decay_steps = steps - decay_from
    left = (1 + math.cos(math.pi * done / decay_steps)) / 2 if optim.schedule == "cosine" else 1 - done / decay_steps
    return peak * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * left)


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """Applies `learning_rate` at every step. Each parameter group's own learning rate is its peak."""

    def __init__(self, optimizer: Optimizer, optim: OptimSettings, steps: int) -> None:
        self.optim = optim
        self.steps = steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch + 1  # torch calls a step an epoch
        return [learning_rate(step, self.steps, self.optim, float(peak)) for peak in self.base_lrs]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also set the learning rates, since a restored optimiser may hold the rates of the step before."""
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
