"""List a sweep's jobs and their cost, without preparing a corpus or training."""

from functools import cache
from typing import Any

from hrope.config import TrainSettings
from hrope.core.console import print_table
from hrope.model.cost import flops_per_token, parameter_count
from hrope.training.options import TrainerOptions

_GPT2_VOCAB = 50_257


def show(jobs: list[tuple[str, TrainSettings]]) -> int:
    from hrope.training.hardware import choose_hardware, estimated_hours, matmul_flops

    measured = cache(matmul_flops)
    rows: list[tuple[Any, ...]] = []
    for name, settings in jobs:
        hardware, vocab = choose_hardware(TrainerOptions.of(settings)), _vocab_size(settings)
        flops = settings.tokens * flops_per_token(settings.model, vocab)
        # Best, last and each snapshot hold the weights once; the resume checkpoint three times.
        disk = 4 * parameter_count(settings.model, vocab) * (5 + len(settings.snapshots))
        peak = measured(hardware.accelerator, hardware.precision) * (
            1 if hardware.accelerator == "cpu" else hardware.world_size
        )
        rows.append((name, settings.tokens, flops, disk, estimated_hours(flops, peak, hardware.accelerator)))
    rows.append((f"all {len(jobs)}, one after another", *(sum(row[i] for row in rows) for i in range(1, 5))))
    print_table(
        f"Dry run on {hardware.name}",
        ["job", "tokens", "FLOPs", "disk", "hours"],
        (
            (name, f"{tokens:,}", f"{flops:.2e}", f"{disk / 1e6:,.0f} MB", f"{hours:,.2f}")
            for name, tokens, flops, disk, hours in rows
        ),
    )
    print("Hours are estimated from a matrix product timed just now. A corpus store adds about 6 bytes a token.")
    return 0


def _vocab_size(settings: TrainSettings) -> int:
    from data_modules.build.cache import open_store
    from data_modules.build.tokenizer import load_named

    corpus = settings.corpus
    if corpus.store is not None:
        return open_store(corpus).info.vocab_size
    return {"bpe": corpus.vocab_size, "gpt2": _GPT2_VOCAB}.get(corpus.tokenizer) or load_named(
        corpus.tokenizer
    ).get_vocab_size()
