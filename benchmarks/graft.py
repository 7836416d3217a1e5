"""A graft's training step against fine-tuning the plain pythia-70m in transformers, in float32 on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Finding, in_turns, settings_for
from hrope.config import TrainSettings
from hrope.model.base_models import load_language_model, with_base
from hrope.model.graft import Graft
from hrope.training.optimizer import build_optimizer

_BASE, _VOCAB = "EleutherAI/pythia-70m", 50_000


def _step(settings: TrainSettings) -> Callable[[], None]:
    """Without a graft in the settings, it is the plain model's."""
    grafted, tokens = settings.model.graft, torch.randint(_VOCAB, (settings.batch_size, settings.model.context))
    coords = torch.arange(tokens.shape[1])[:, None].expand(*tokens.shape, 3) // torch.tensor([64, 16, 1])
    model = Graft(settings.model, _VOCAB) if grafted else load_language_model(_BASE, attn_implementation="sdpa").train()
    optimizer = build_optimizer(model, settings.optim)

    def work() -> None:
        loss = model.loss(tokens, coords, tokens) / tokens.numel() if grafted else model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return work


def run(scratch: Path) -> Iterator[Finding]:
    cases = {"plain": (), "frozen": (f"graft={_BASE}",), "trained": (f"graft={_BASE}", "model.graft.train_base=true")}
    contenders = {
        name: partial(_step, with_base(settings_for(scratch, "scale=graft", "optim.lr=1e-5", *overrides)))
        for name, overrides in cases.items()
    }
    timings = in_turns(contenders, rounds=5)
    plain = timings.pop("plain")
    for name, ours in timings.items():
        what = f"Graft on pythia-70m, base {name}: a step's time over plain fine-tuning"
        yield Finding(what, plain.speed_over(ours), high=1, detail=f"{ours.median:.1f} against {plain.median:.1f} s")
        detail = f"{ours.peak_bytes / 1e9:.2f} against {plain.peak_bytes / 1e9:.2f} GB"
        yield Finding("The same: peak memory", [ours.peak_bytes / plain.peak_bytes], high=1, detail=detail)
