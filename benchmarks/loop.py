"""The real training loop against the bare step, and the axial models against `rope`."""

import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import Finding, Timing, settings_for
from benchmarks.step import steps
from hrope.training.job import train

_STEPS, _ROUNDS = 10, 5


def run(scratch: Path) -> Iterator[Finding]:
    shared = (
        "scale=laptop",
        f"steps={_STEPS + 1}",
        f"log_every={_STEPS + 1}",
        "validation_windows=1",
        "logger.mode=offline",
    )
    settings = settings_for(scratch, *shared)
    bare_steps = steps(True, settings, settings.corpus.vocab_size, settings.batch_size, _STEPS, "cpu")
    bare_steps()
    timings = {name: Timing() for name in ("bare", "hierarchical", "random_axial", "rope")}
    for number in range(_ROUNDS):
        for name, timing in timings.items():
            if name == "bare":
                started = time.perf_counter()
                bare_steps()
                timing.seconds.append(time.perf_counter() - started)
                continue
            outcome = train(
                settings_for(scratch / "loop", *shared, f"model={name}", f"seed={number}", f"cache_dir={scratch}/cache")
            )
            speed = pd.read_csv(Path(outcome.detail, "metrics.csv"))["tokens_per_second"].iloc[-1]  # after step 1
            timing.seconds.append(_STEPS * settings.batch_size * settings.model.context / speed)
    yield Finding(
        "The real loop: speed over the bare step", timings["hierarchical"].speed_over(timings["bare"]), low=0.95
    )
    for name in ("hierarchical", "random_axial"):
        yield Finding(f"`{name}`: speed over `rope`", timings[name].speed_over(timings["rope"]), low=0.95)
