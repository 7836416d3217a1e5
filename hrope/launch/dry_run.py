"""List a sweep's jobs and their cost, without preparing a corpus or training."""

from dataclasses import replace
from functools import cache
from typing import Any

from data_modules.tasks.example import VOCAB_SIZE
from hrope.config import TrainSettings
from hrope.core.console import print_table
from hrope.model.base_models import with_base
from hrope.model.cost import flops_per_token, parameter_count, training_bytes

_GPT2_VOCAB = 50_257


def show(jobs: list[tuple[str, TrainSettings]]) -> int:
    import torch

    from hrope.training.hardware import (
        H100_FLOAT32_FLOPS,
        H100_FLOPS,
        H100_MEMORY,
        LOSS_BYTES,
        USABLE_MEMORY,
        choose_hardware,
        estimated_hours,
        matmul_flops,
        micro_batch_size,
    )

    measured = cache(matmul_flops)
    rows: list[tuple[Any, ...]] = []
    for name, asked in jobs:
        settings = with_base(asked, pin=False)
        hardware, vocab = choose_hardware(settings), vocab_size(settings)
        flops = settings.tokens * flops_per_token(settings.model, vocab)
        # Best, last and each snapshot hold the weights once; the resume checkpoint three times.
        disk = 4 * parameter_count(settings.model, vocab) * (5 + len(settings.snapshots))
        peak = measured(hardware.device, hardware.precision) * (
            1 if hardware.accelerator == "cpu" else hardware.world_size
        )
        precision, rated = (
            ("32-true", H100_FLOAT32_FLOPS) if settings.precision == "32-true" else ("bf16-mixed", H100_FLOPS)
        )
        hours = estimated_hours(flops, peak, hardware.accelerator), estimated_hours(flops, rated, "cuda")
        micro = micro_batch_size(
            settings, replace(hardware, device=torch.device("cuda"), precision=precision), vocab, H100_MEMORY
        )
        kept = training_bytes(settings.model, vocab, micro, precision)
        needed = max(kept / USABLE_MEMORY, kept + LOSS_BYTES * vocab)
        rows.append((name, settings.tokens, flops, disk, *hours, needed))
    *summed, memory = list(zip(*rows, strict=True))[1:]
    rows.append((f"all {len(jobs)}, one after another", *map(sum, summed), max(memory)))
    print_table(
        f"Dry run on {hardware.name}",
        ["job", "tokens", "FLOPs", "disk", "hours", "on one H100"],
        (
            (
                name,
                f"{tokens:,}",
                f"{flops:.2e}",
                f"{disk / 1e6:,.0f} MB",
                f"{here:,.2f}",
                f"{gpu:,.2f} h, {size / 1e9:,.1f} GB",
            )
            for name, tokens, flops, disk, here, gpu, size in rows
        ),
    )
    print(
        "Hours are estimated from a matrix product timed just now. The H100's are computed, at 18% of its peak, "
        "and its memory with all activations kept and room to spare. A corpus store adds about 6 bytes a token."
    )
    return 0


def vocab_size(settings: TrainSettings) -> int:
    """That of a job, found without preparing its corpus."""
    from data_modules.build.cache import open_store
    from data_modules.build.tokenizer import load_named

    corpus, graft = settings.corpus, settings.model.graft
    if settings.task:
        return VOCAB_SIZE
    if graft and graft.shape:
        return graft.shape.vocab_size
    if corpus.store is not None:
        return open_store(corpus).info.vocab_size
    return {"bpe": corpus.vocab_size, "gpt2": _GPT2_VOCAB}.get(corpus.tokenizer) or load_named(
        corpus.tokenizer
    ).get_vocab_size()
