"""Time to a loss at the `laptop` shape: `recipe=fast` against the standard recipe, and against GPT-NeoX.

Ours train in their default precision, and GPT-NeoX in float32. WikiText-2 comes from
the folder that HROPE_TEST_DATA names, or else from the Hub.
"""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import neox
from benchmarks.harness import Finding, settings_for
from data_modules.datamodule import Batch
from hrope.training.fit import build_parts
from hrope.training.hardware import has_native_bf16
from hrope.training.optimizer import Schedule, build_optimizer
from hrope.training.plan import plan_job

_TUNED_RATE = 4.5e-3  # see docs/performance.md
_ROUNDS = 20


class Contender:
    """A training run that is timed in parts, so that all of them meet the same drift of the machine."""

    def __init__(self, scratch: Path, *overrides: str, baseline: bool = False) -> None:
        self.settings = settings = settings_for(scratch, "scale=laptop", *overrides)
        job, self.baseline = plan_job(settings), baseline
        module, self.data = build_parts(job, settings.batch_size, 1)
        torch.manual_seed(settings.seed)
        self.model = neox(settings.model, job.store.info.vocab_size, "sdpa") if baseline else module.model
        self.optimizer = build_optimizer(self.model, settings.optim)
        self.schedule = Schedule(self.optimizer, settings.optim, settings.steps)
        self.step, self.seconds = 0, 0.0

    def _summed_loss(self, batch: Batch) -> Tensor:
        if not self.baseline:
            with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16()):
                return self.model.loss(*batch)
        logits = self.model(batch.tokens).logits
        return functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum")

    def train_a_round(self) -> None:
        started, first = time.perf_counter(), self.step
        self.step += self.settings.steps // _ROUNDS
        for batch in map(self.data.training.__getitem__, range(first, self.step)):
            (self._summed_loss(batch) / batch.targets.numel()).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
        self.seconds += time.perf_counter() - started

    @torch.no_grad()
    def validation_loss(self) -> float:
        batches = list(self.data.val_dataloader())
        return float(sum(map(self._summed_loss, batches)) / sum((batch.targets >= 0).sum() for batch in batches))


def _time_to(what: str, ours: Contender, target: float, seconds: float, high: float = math.inf) -> Finding:
    """A run that ends above the target never gets there."""
    loss = ours.validation_loss()
    detail = f"loss {loss:.3f} in {ours.seconds:.0f} s against {target:.3f} in {seconds:.0f} s"
    return Finding(what, [ours.seconds / seconds if loss <= target else math.inf], high=high, detail=detail)


def _both_recipes(scratch: Path, *corpus: str) -> tuple[Contender, Contender]:
    return Contender(scratch, *corpus), Contender(scratch, *corpus, "recipe=fast", "steps=400")


def _on_python(scratch: Path) -> Iterator[Finding]:
    """The corpus on which both recipes were tuned."""
    standard, fast = _both_recipes(scratch)
    tuned, baseline = Contender(scratch, f"optim.lr={_TUNED_RATE}"), Contender(scratch, baseline=True)
    brief = Contender(scratch, "recipe=fast", "steps=360")  # 400 steps end well below the standard recipe's loss
    curve = []  # of GPT-NeoX, in its last quarter
    for number in range(1, _ROUNDS + 1):
        for contender in (standard, fast, brief, tuned, baseline):
            contender.train_a_round()
        if number >= 0.75 * _ROUNDS:
            curve.append((baseline.step, baseline.seconds, baseline.validation_loss()))
    target = standard.validation_loss()
    yield _time_to("Python: time of 400 fast steps over the standard recipe's", fast, target, standard.seconds, 0.6)
    yield _time_to("The same at the tuned learning rate", fast, tuned.validation_loss(), tuned.seconds)
    step, seconds, _ = next((point for point in curve if point[2] <= target), curve[-1])
    what = f"fast steps over GPT-NeoX's time to the standard recipe's loss, at its step {step}"
    yield _time_to(f"400 {what}", fast, target, seconds)
    yield _time_to(f"360 {what}", brief, target, seconds, 0.25 if has_native_bf16() else math.inf)


def run(scratch: Path) -> Iterator[Finding]:
    yield from _on_python(scratch)
    local = [f"paths.wikitext2={data}/wikitext-2"] if (data := os.environ.get("HROPE_TEST_DATA")) else []
    standard, fast = _both_recipes(scratch, "corpus=wikitext2", *local)
    for _ in range(_ROUNDS):
        standard.train_a_round()
        fast.train_a_round()
    what = "WikiText-2: time of 400 fast steps over the standard recipe's"
    yield _time_to(what, fast, standard.validation_loss(), standard.seconds, 0.6)
