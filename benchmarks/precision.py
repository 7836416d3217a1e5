"""The final validation loss of `laptop` runs in bf16, less that in float32, over three seeds.

A CPU without native bf16 computes each of its products in float32 and rounds the result, as the hardware does.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Finding, settings_for
from hrope.runs.manifest import read_manifest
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


def final_loss(scratch: Path, seed: int, precision: str, *more: str) -> float:
    chosen = f"seed={seed}", f"trainer.precision={precision}", *more
    settings = settings_for(scratch, "scale=laptop", "logger=none", *chosen)
    with nullcontext() if precision == "32-true" or has_native_bf16() else _RoundedProducts():
        loss = read_manifest(Path(train(settings).detail)).last_validation_loss
    assert loss is not None
    return loss


def run(scratch: Path) -> Iterator[Finding]:
    exact = [final_loss(scratch, seed, "32-true") for seed in range(3)]

    def compared(what: str, *case: str, limit: float = math.inf) -> Finding:
        gaps = [final_loss(scratch, seed, *case) - loss for seed, loss in enumerate(exact)]
        detail = ", ".join(f"{gap:+.4f}" for gap in gaps)
        return Finding(f"Final loss {what} less float32's, mean of 3 seeds", [sum(gaps) / 3], -limit, limit, detail)

    yield compared(f"in {'native' if has_native_bf16() else 'emulated'} bf16", "bf16-mixed", limit=0.01)
    # The same gradients summed in another order show how far rounding alone moves a run.
    yield compared("in float32, in two micro-batches,", "32-true", "micro_batch_size=2", f"run_root={scratch}/halves")
