"""A training step against GPT-NeoX's: on the CPU, and compiled in bf16 on a GPU where there is one."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.baseline import GPT2_VOCAB, neox
from benchmarks.harness import Finding, in_turns, settings_for
from hrope.config import TrainSettings
from hrope.model import kernels
from hrope.model.cost import flops_per_token
from hrope.model.transformer import Transformer
from hrope.training.hardware import choose_hardware, peak_flops
from hrope.training.optimizer import build_optimizer

_MATRIX, _PRODUCTS = 4096, 2


def steps(ours: bool, settings: TrainSettings, vocab: int, batch: int, count: int, device: str) -> Callable[[], None]:
    tokens, cuda = torch.randint(vocab, (batch, settings.model.context), device=device), device == "cuda"
    coords = torch.randint(32, (*tokens.shape, 3), device=device)
    if ours:
        model = Transformer(settings.model, vocab).to(device)
        if cuda:
            model.compile_training()
    else:
        model = neox(settings.model, vocab, "sdpa").to(device).train()
        if cuda:
            model.compile()
    optimizer = build_optimizer(model, settings.optim)

    def work() -> None:
        for _ in range(count):
            with torch.autocast(device, torch.bfloat16, enabled=cuda):
                loss = (
                    model.loss(tokens, coords, tokens) / tokens.numel() if ours else model(tokens, labels=tokens).loss
                )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return work


def _steps_without_onednn(*case: Any) -> Callable[[], None]:
    kernels.PREFER_ONEDNN = False
    return steps(True, *case)


def _products(fastest: bool) -> Callable[[], None]:
    kernels.PREFER_ONEDNN &= fastest
    matrix, out = torch.randn(2, _MATRIX, _MATRIX)

    def work() -> None:
        for _ in range(_PRODUCTS):
            kernels.product(matrix, matrix, out)

    return work


def _library_share(settings: TrainSettings) -> float:
    """The share of a step, by torch's profiler, that is matrix products and attention. The baseline has those too."""
    with patch.object(kernels, "PREFER_ONEDNN", False):
        (work := steps(True, settings, settings.corpus.vocab_size, settings.batch_size, 5, "cpu"))()
        with torch.profiler.profile() as profile:
            work()
    seconds = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    return sum(time for name, time in seconds.items() if re.search("mm_?$|attention", name)) / sum(seconds.values())


def run(scratch: Path) -> Iterator[Finding]:
    paper, laptop = (settings_for(scratch, f"scale={scale}") for scale in ("paper", "laptop"))
    yield Finding("`laptop` step without oneDNN: share of matrix products and attention", [_library_share(laptop)])
    cases = [(laptop, laptop.corpus.vocab_size, 4, 5, "cpu"), (paper, GPT2_VOCAB, 2, 1, "cpu")]
    for case in cases + [(paper, GPT2_VOCAB, 16, 20, "cuda")] * torch.cuda.is_available():
        settings, vocab, batch, count, device = case
        against_matmul, onednn = settings is paper and device == "cpu", kernels.PREFER_ONEDNN and device == "cpu"
        contenders = {"ours": partial(steps, True, *case), "neox": partial(steps, False, *case)}
        if onednn:
            contenders["plain"] = partial(_steps_without_onednn, *case)
        libraries = ["torch.mm", "oneDNN"][: against_matmul * (1 + onednn)]
        contenders |= {name: partial(_products, name == "oneDNN") for name in libraries}
        timings = in_turns(contenders, rounds=5 if against_matmul else 9)
        ours, theirs, tokens = timings["ours"], timings["neox"], count * batch * settings.model.context
        what = f"Training, `{settings.scale_name}` shape, {device}, micro-batch {batch}: speed over GPT-NeoX"
        detail = f"{tokens / ours.median:,.0f} against {tokens / theirs.median:,.0f} tokens/s"
        yield Finding(what, ours.speed_over(theirs), low=1.4 if device == "cpu" else 1.3, detail=detail)
        if onednn:
            yield Finding("The same without oneDNN", timings["plain"].speed_over(theirs), low=1.4)
        flops = tokens * flops_per_token(settings.model, vocab)
        for name in libraries:
            shares = [speed * flops / (2 * _MATRIX**3 * _PRODUCTS) for speed in ours.speed_over(timings[name])]
            what = f"`paper` shape: model FLOP/s over a large matrix product's, by {name}"
            yield Finding(what, shares, low=0.75, detail=f"{flops / ours.median / 1e9:.0f} GFLOP/s")
        if against_matmul:
            detail = f"{ours.peak_bytes / 1e9:.2f} against {theirs.peak_bytes / 1e9:.2f} GB"
            ratio = [ours.peak_bytes / theirs.peak_bytes]
            yield Finding("`paper` step: peak memory over GPT-NeoX's", ratio, high=0.6, detail=detail)
        if device == "cuda":
            peak = peak_flops(choose_hardware(settings))
            yield Finding(f"MFU on {torch.cuda.get_device_name()}", [flops / s / peak for s in ours.seconds], low=0.35)
