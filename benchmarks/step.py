"""A training step against GPT-NeoX's: on the CPU, also in bf16 if that is native, and compiled on any GPU."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.baseline import GPT2_VOCAB, llama, neox
from benchmarks.harness import Finding, in_turns, settings_for
from hrope.config import TrainSettings
from hrope.evaluation.cost import flops_per_token
from hrope.model import kernels
from hrope.model.transformer import Transformer
from hrope.training.hardware import choose_hardware, has_native_bf16, peak_flops
from hrope.training.optimizer import build_optimizer

_MATRIX, _PRODUCTS = 4096, 2


def steps(
    ours: bool, settings: TrainSettings, vocab: int, batch: int, count: int, device: str, bf16: bool = False
) -> Callable[[], None]:
    tokens, cuda = torch.randint(vocab, (batch, settings.model.context), device=device), device == "cuda"
    coords = torch.randint(32, (*tokens.shape, len(settings.model.axes)), device=device)
    if settings.model.mask_documents:  # a document has 200 tokens on average
        coords[..., -1] = (torch.rand(tokens.shape, device=device) < 1 / 200).cumsum(dim=1)
    if ours:
        model = Transformer(settings.model, vocab).to(device)
        if cuda:
            model.compile_training()
    else:
        baseline = llama if settings.model.block == "llama" else neox
        model = baseline(settings.model, vocab, "sdpa").to(device).train()
        if cuda:
            model.compile()
    optimizer = build_optimizer(model, settings.optim)

    def work() -> None:
        for _ in range(count):
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = (
                    model.loss(tokens, coords, tokens) / tokens.numel() if ours else model(tokens, labels=tokens).loss
                )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return work


def _on_one_thread(*case: Any) -> Callable[[], None]:
    torch.set_num_threads(1)
    return steps(True, *case)


def _products() -> Callable[[], None]:
    matrix, out = torch.randn(2, _MATRIX, _MATRIX)

    def work() -> None:
        for _ in range(_PRODUCTS):
            kernels.product(matrix, matrix, out)

    return work


def _profile(*case: Any) -> Iterator[Finding]:
    """The shares of a step, by torch's profiler, that the baseline runs through the same library."""
    (work := steps(True, *case))()
    with torch.profiler.profile() as profile:
        work()
    seconds = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    for part, pattern in (("matrix products", "mm_?$|linear_pointwise"), ("fused attention", "attention")):
        share = sum(time for name, time in seconds.items() if re.search(pattern, name)) / sum(seconds.values())
        yield Finding(f"The same: the share of {part}", [share])


def _compare(target: float, *case: Any) -> Iterator[Finding]:
    settings, vocab, batch, count, device, bf16 = case
    is_small, is_plain = settings.scale_name == "laptop", device == "cpu" and not bf16
    contenders = {"ours": partial(steps, True, *case), "neox": partial(steps, False, *case)}
    contenders |= {"product": partial(_products)} if is_plain else {}
    contenders |= {"one thread": partial(_on_one_thread, *case)} if is_small else {}
    timings = in_turns(contenders, rounds=9 if is_small else 4)
    ours, theirs, tokens = timings["ours"], timings["neox"], count * batch * settings.model.context
    what = f"Training, `{settings.scale_name}` shape, {device}, {'bf16' if bf16 else 'float32'}: speed over GPT-NeoX"
    detail = f"{tokens / ours.median:,.0f} against {tokens / theirs.median:,.0f} tokens/s"
    yield Finding(what, ours.speed_over(theirs), low=target, detail=detail)
    flops = tokens * flops_per_token(settings.model, vocab)
    if is_plain:
        shares = [speed * flops / (2 * _MATRIX**3 * _PRODUCTS) for speed in ours.speed_over(timings["product"])]
        detail = f"{flops / ours.median / 1e9:.0f} GFLOP/s"
        yield Finding("The same: model FLOP/s over a large matrix product's", shares, detail=detail)
    if is_small:
        yield Finding("The same: speed over one thread's", ours.speed_over(timings["one thread"]))
        yield from _profile(*case)
    elif device == "cpu":
        detail = f"{ours.peak_bytes / 1e9:.2f} against {theirs.peak_bytes / 1e9:.2f} GB"
        yield Finding("The same: peak memory", [ours.peak_bytes / theirs.peak_bytes], high=0.6, detail=detail)
    else:
        peak = peak_flops(choose_hardware(settings))
        yield Finding(f"MFU on {torch.cuda.get_device_name()}", [flops / s / peak for s in ours.seconds], low=0.35)


def run(scratch: Path) -> Iterator[Finding]:
    paper, laptop = (settings_for(scratch, f"scale={scale}") for scale in ("paper", "laptop"))
    yield from _compare(1.5, laptop, laptop.corpus.vocab_size, 4, 5, "cpu", False)
    if has_native_bf16():
        yield from _compare(2, laptop, laptop.corpus.vocab_size, 4, 5, "cpu", True)
    yield from _compare(1.4, paper, GPT2_VOCAB, 2, 1, "cpu", False)
    if torch.cuda.is_available():
        yield from _compare(1.3, paper, GPT2_VOCAB, 16, 20, "cuda", True)
