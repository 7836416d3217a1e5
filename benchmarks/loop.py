"""The real training loop against the bare step, and the axial models against `rope`.

A bare step runs after each real one, so both meet the same noise. It is also the yardstick between the models.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl

from benchmarks.harness import Finding, settings_for
from benchmarks.step import steps
from hrope.training.fit import Training
from hrope.training.hardware import choose_hardware
from hrope.training.plan import plan_job

_ROUNDS = 7


class _Alternate(pl.Callback):
    def __init__(self, bare_step: Callable[[], None]) -> None:
        self.bare_step = bare_step
        self.clock: list[float] = []  # before and after each bare step

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.clock.append(time.perf_counter())
        self.bare_step()
        self.clock.append(time.perf_counter())


def _speeds(scratch: Path, model: str) -> np.ndarray:
    """Over the bare step, per round. A round is the steps from one log row to the next; the first warms up."""
    length = settings_for(scratch, "scale=laptop").log_every
    overrides = f"model={model}", f"steps={(1 + _ROUNDS) * length + 1}", "validation_windows=1", "logger.mode=offline"
    settings = settings_for(scratch, "scale=laptop", "trainer.precision=32-true", *overrides)
    alternate = _Alternate(steps(True, settings, settings.corpus.vocab_size, settings.batch_size, 1, "cpu"))
    training = Training(plan_job(settings), choose_hardware(settings))
    training.trainer.callbacks.insert(0, alternate)  # type: ignore[attr-defined]
    training.run()
    bare, real = np.diff(alternate.clock[:-1]).reshape(-1, length, 2).sum(axis=1)[1:].T
    return bare / real


def run(scratch: Path) -> Iterator[Finding]:
    speeds = {model: _speeds(scratch, model) for model in ("hierarchical", "random_axial", "rope")}
    yield Finding("The real loop: speed over the bare step", speeds["hierarchical"].tolist(), low=0.95)
    for model in ("hierarchical", "random_axial"):
        yield Finding(f"`{model}`: speed over `rope`", (speeds[model] / speeds["rope"]).tolist(), low=0.95)
