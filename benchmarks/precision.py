"""Whole `laptop` runs in bf16 against float32, over six seeds: the time of the default sweep, and the final loss."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from benchmarks.harness import Finding
from benchmarks.sweep import IN_TURN, train_command
from hrope.runs.listing import run_folders
from hrope.runs.run import Run, load_run
from hrope.training.hardware import has_native_bf16


def _sweep(scratch: Path, *overrides: str) -> tuple[float, list[Run]]:
    """Return the seconds of the whole command, and its runs in the order of their seeds."""
    seconds, _, folder = train_command(scratch, "-m", *overrides)
    runs = map(load_run, run_folders([str(folder)]))
    return seconds, sorted(runs, key=lambda run: run.manifest.config.seed)


def _gradient_error(run: Run) -> float:
    """The largest relative error that bf16 gives the gradient of any weight, on one held-out window."""
    model = run.model.train().requires_grad_()
    window = next(window for window in run.windows() if len(window.tokens) == run.context)
    gradients = []
    for is_half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            loss = model.loss(window.tokens[None, :-1], window.coords[None, :-1], window.tokens[None, 1:])
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    return max(float((half - exact).norm() / exact.norm()) for exact, half in zip(*gradients, strict=True))


def run(scratch: Path) -> Iterator[Finding]:
    if not has_native_bf16():
        return
    train_command(scratch, "steps=1")  # prepares the corpus
    shares, pairs = [], list[tuple[Run, Run]]()
    for seeds in ("seed=0,1", "seed=2,3", "seed=4,5"):
        (ours, halves), (theirs, exacts) = _sweep(scratch, seeds), _sweep(scratch, seeds, *IN_TURN)
        shares.append(ours / theirs)
        pairs += zip(halves, exacts, strict=True)
    yield Finding("A default sweep of two whole runs: time over one float32 job after another", shares, high=0.55)

    losses = np.array([[run.manifest.last_validation_loss for run in pair] for pair in pairs])
    kinds = " less ".join(run.manifest.precision for run in pairs[0])
    for count in (3, 6):
        gaps = losses[:count, 0] - losses[:count, 1]
        low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
        detail = f"95% interval {low:+.4f} to {high:+.4f}; " + ", ".join(f"{gap:+.4f}" for gap in gaps)
        what = f"The final loss, {kinds}: mean of {count} seeds"
        yield Finding(what, [gaps.mean()], -0.01, 0.01, detail)
    yield Finding("The final loss in float32: deviation between seeds", [losses[:, 1].std(ddof=1)])
    yield Finding("The gradient's relative error in bf16", [_gradient_error(exact) for _, exact in pairs])
