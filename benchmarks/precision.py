"""The final validation loss of `laptop` runs in bf16, less that in float32, over six seeds.

A CPU without native bf16 computes each of its products in float32 and rounds the result, as the hardware does.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Finding, settings_for
from hrope.runs.discovery import load_run
from hrope.runs.run import Run
from hrope.training.job import train
from hrope.training.precision import has_native_bf16


class _RoundedProducts(TorchDispatchMode):
    """torch's own emulation of bfloat16 products is too slow to train with."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, product = dict(kwargs or {}), operator.overloadpacket
        if product not in (torch.ops.aten.mm, torch.ops.aten.bmm) or args[0].dtype != torch.bfloat16:
            return operator(*args, **options)
        result = product(args[0].float(), args[1].float())
        return options["out"].copy_(result) if "out" in options else result.bfloat16()


def _products(is_half: bool) -> AbstractContextManager[Any]:
    return _RoundedProducts() if is_half and not has_native_bf16() else nullcontext()


def _trained(scratch: Path, seed: int, precision: str) -> Run:
    settings = settings_for(scratch, "scale=laptop", "logger=none", f"seed={seed}", f"trainer.precision={precision}")
    with _products(precision != "32-true"):
        return load_run(train(settings).detail)


def _gradient_error(run: Run) -> float:
    """The largest relative error that bf16 gives the gradient of any weight, on one held-out window."""
    model = run.model.train().requires_grad_()
    window = next(window for window in run.windows() if len(window.tokens) == run.context)
    gradients = []
    for is_half in (False, True):
        with _products(is_half):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
                loss = model.loss(window.tokens[None, :-1], window.coords[None, :-1], window.tokens[None, 1:])
            gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    return max(float((half - exact).norm() / exact.norm()) for exact, half in zip(*gradients, strict=True))


def run(scratch: Path) -> Iterator[Finding]:
    pairs = [[_trained(scratch, seed, precision) for precision in ("bf16-mixed", "32-true")] for seed in range(6)]
    losses = np.array([[run.manifest.last_validation_loss for run in pair] for pair in pairs])
    kind = "native" if has_native_bf16() else "emulated"
    for count in (3, 6):
        gaps = losses[:count, 0] - losses[:count, 1]
        low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
        detail = f"95% interval {low:+.4f} to {high:+.4f}; " + ", ".join(f"{gap:+.4f}" for gap in gaps)
        what = f"Final loss in {kind} bf16 less float32's, mean of {count} seeds"
        yield Finding(what, [gaps.mean()], -0.01, 0.01, detail)
    yield Finding("The final loss in float32: deviation between seeds", [losses[:, 1].std(ddof=1)])
    yield Finding(f"The gradient's relative error in {kind} bf16", [_gradient_error(exact) for _, exact in pairs])
