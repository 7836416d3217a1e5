"""Muon (Jordan et al. 2024): momentum whose update is made orthogonal, for matrices; AdamW for all else."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from hrope.config import MuonSettings

HAS_AMX = torch.cpu.get_capabilities().get("amx_tile", False)  # Intel's matrix unit, which multiplies in bfloat16
_QUINTIC = 3.4445, -4.7750, 2.0315  # applied again and again, it takes a singular value below 1 to between 0.7 and 1.2
_ADAMW_SIZE = 0.2  # the usual root mean square of an update by AdamW (Liu et al. 2025)


def orthogonalise(matrices: Tensor, iterations: int) -> Tensor:
    """Matrices [count, rows, columns] with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, iterations).mT
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(fastest_dtype(x.device))
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is exact enough for `orthogonalise`, but very slow where it has to be emulated."""
    on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if on_gpu or (device.type == "cpu" and HAS_AMX) else torch.float32


class Muon(torch.optim.Optimizer):
    """One optimiser for the whole model. A group with `orthogonal=True` gets Muon, and any other gets AdamW.

    torch's own Muon takes matrices alone, one at a time, and always in bfloat16.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], muon: MuonSettings, betas: tuple[float, float]) -> None:
        own = {"orthogonal": False, "momentum": muon.momentum, "iterations": muon.iterations}
        super().__init__(groups, own | {"betas": betas, "fused": True})  # fused keeps the step counts on the device

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon if group["orthogonal"] else self._adamw)(weights, group)
        return loss

    def _kept(self, weights: list[Tensor], name: str, start: Callable[[Tensor], Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = start(weight)
        return [self.state[weight][name] for weight in weights]

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight, mean in zip(weights, self._kept(weights, "momentum", torch.zeros_like), strict=True):
            mean.lerp_(weight.grad, 1 - group["momentum"])
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            by_shape[weight.shape].append((weight, weight.grad.lerp(mean, group["momentum"])))  # Nesterov's look-ahead
        for shape, pairs in by_shape.items():
            alike, aheads = zip(*pairs, strict=True)
            updates = orthogonalise(torch.stack(aheads), group["iterations"]).contiguous()
            for weight, update in zip(alike, updates, strict=True):
                weight.add_(update, alpha=-group["lr"] * _ADAMW_SIZE * math.sqrt(max(shape)))

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        adamw(
            weights,
            [weight.grad for weight in weights],
            self._kept(weights, "exp_avg", torch.zeros_like),
            self._kept(weights, "exp_avg_sq", torch.zeros_like),
            [],
            self._kept(weights, "step", lambda weight: weight.new_zeros((), dtype=torch.float32)),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
