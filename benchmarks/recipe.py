"""Time to a loss at the `laptop` shape: `recipe=fast` against the standard recipe, and against GPT-NeoX.

WikiText-2 and OpenWebText come from the folder that HROPE_TEST_DATA names, or else from the Hub.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import neox
from benchmarks.harness import Finding, settings_for
from data_modules.datamodule import Batch
from hrope.model import kernels
from hrope.training import muon
from hrope.training.optimizer import Schedule, build_optimizer
from hrope.training.parts import build_parts
from hrope.training.plan import plan_job

_FOLDERS = {"python_stdlib": None, "wikitext2": "wikitext-2", "openwebtext": "openwebtext"}
_TUNED_RATE = 4.5e-3  # see the recipes in docs/training.md
_SHORTER = 340  # steps: 300 end above the standard recipe's loss, and 400 well below it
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


def _time_to(what: str, ours: Contender, target: float, seconds: float, high: float = float("inf")) -> Finding:
    """A run that ends above the target never gets there."""
    loss = ours.validation_loss()
    detail = f"loss {loss:.3f} in {ours.seconds:.0f} s against {target:.3f} in {seconds:.0f} s"
    return Finding(what, [ours.seconds / seconds if loss <= target else float("inf")], high=high, detail=detail)


def _on_corpus(scratch: Path, name: str, with_baseline: bool) -> Iterator[Finding]:
    corpus, data = [f"corpus={name}"], os.environ.get("HROPE_TEST_DATA")
    corpus += [f"paths.{name}={data}/{_FOLDERS[name]}"] if data and _FOLDERS[name] else []
    runs = {
        "standard": Contender(scratch, *corpus),
        "tuned": Contender(scratch, *corpus, f"optim.lr={_TUNED_RATE}"),
        "fast": Contender(scratch, *corpus, "recipe=fast", "steps=400"),
    }
    if with_baseline:
        runs["shorter"] = Contender(scratch, *corpus, "recipe=fast", f"steps={_SHORTER}")
        runs["neox"] = Contender(scratch, *corpus, baseline=True)
    curve = []  # of GPT-NeoX, in its second half
    for number in range(_ROUNDS):
        for contender in runs.values():
            contender.train_a_round()
        if with_baseline and number >= _ROUNDS // 2 - 1:
            curve.append((runs["neox"].step, runs["neox"].seconds, runs["neox"].validation_loss()))

    target, what = runs["standard"].validation_loss(), f"`{name}`: time of 400 fast steps over the standard recipe's"
    yield _time_to(what, runs["fast"], target, runs["standard"].seconds, 0.6)
    yield _time_to(
        "The same at the tuned learning rate", runs["fast"], runs["tuned"].validation_loss(), runs["tuned"].seconds
    )
    if with_baseline:
        step, seconds, _ = next((point for point in curve if point[2] <= target), curve[-1])
        for ours in (runs["fast"], runs["shorter"]):
            what = f"`{name}`: time of {ours.step} fast steps over GPT-NeoX's to that loss, at its step {step}"
            yield _time_to(what, ours, target, seconds, 0.4)


def run(scratch: Path) -> Iterator[Finding]:
    with patch.object(kernels, "PREFER_ONEDNN", False), patch.object(muon, "HAS_AMX", False):  # both use oneDNN
        for number, name in enumerate(_FOLDERS):
            yield from _on_corpus(scratch, name, with_baseline=not number)
