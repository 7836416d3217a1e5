"""Timed training steps, which give a benchmark's cost and each arm's speed."""

import math
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import TypeVar

import torch

from hrope.benchmark.plan import Entry
from hrope.config import TrainSettings
from hrope.core.devices import choose_device
from hrope.core.processes import Pool
from hrope.stats.intervals import Estimate, across_seeds
from hrope.training.fit import build_parts
from hrope.training.hardware import DTYPES, choose_hardware, micro_batch_size
from hrope.training.optimizer import build_optimizer
from hrope.training.options import TrainerOptions

T = TypeVar("T")
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 20
_SECONDS_FOR_EACH_ARM = 2
_OVERHEAD = 1.6  # a run's time over that of its bare steps: it also draws examples, validates, saves and is measured


def cost(entries: list[Entry], at_once: Callable[[list[TrainSettings]], int]) -> list[str]:
    """Sentences that say what is left to train, and how long that takes at this machine's speed."""
    first = entries[0]
    arms = "; ".join(dict.fromkeys(entry.arm.name for entry in entries))
    corpora = ", ".join(dict.fromkeys(entry.corpus for entry in entries))
    seeds = ", ".join(map(str, first.seeds))
    searching = sum(len(entry.search_jobs) for entry in entries)
    to_do = "none is left"
    if left := [entry.settings for entry in entries for _ in range(entry.runs_left())]:
        together = at_once(left)
        minutes = math.ceil(apart(_seconds_left, entries) / together / 60)
        to_do = f"{len(left)} are left to train, {together} at a time: about {minutes} minute(s)"
    return [
        f"Arms: {arms}. On {corpora}, {searching} runs search their settings, and the best get the seeds {seeds}.",
        f"Of these {searching + len(entries) * len(first.seeds)} runs in {first.settings.run_root}, {to_do}.",
    ]


def apart(timing: Callable[[list[Entry]], T], entries: list[Entry]) -> T:
    """Call `timing`. On a GPU it gets a process of its own, whose end gives the memory back to the jobs."""
    device = choose_device(TrainerOptions.of(entries[0].settings).accelerator, "trainer.accelerator")
    with Pool(0 if device == "cpu" else 1) as pool:
        return pool.submit(timing, entries)()


def _seconds_left(entries: list[Entry]) -> float:
    """How long the runs that are left would take, one after another."""
    seconds = 0.0
    for entry in entries:
        if runs := entry.runs_left():
            step = _step_timer(entry)
            seconds += runs * entry.settings.steps * median(step() for _ in range(_FEWEST_ROUNDS)) * _OVERHEAD
    return seconds


def speeds(entries: list[Entry]) -> list[Estimate]:
    """Each arm's steps a second over the baseline's, with an interval over rounds of one step for each arm."""
    timers = list(map(_step_timer, entries))
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS:
        rounds.append([step() for step in timers])
        if len(rounds) >= _FEWEST_ROUNDS and sum(map(fmean, rounds)) >= _SECONDS_FOR_EACH_ARM:
            break
    logs = [across_seeds([math.log(seconds[0] / seconds[arm]) for seconds in rounds]) for arm in range(len(entries))]
    return [Estimate(math.exp(ratio.value), math.exp(ratio.low), math.exp(ratio.high)) for ratio in logs]


def _step_timer(entry: Entry) -> Callable[[], float]:
    """Return a function that takes one uncompiled training step of a new model, and gives its seconds."""
    job = entry.first_job
    hardware = choose_hardware(job.settings)
    module, data = build_parts(job, micro_batch_size(job.settings, hardware, job.store.info.vocab_size), world_size=1)
    model = module.model.to(hardware.device).train()
    dtype = DTYPES[hardware.precision]
    optimizer = build_optimizer(model, job.settings.optim)

    def step() -> float:
        started = time.perf_counter()
        for index in range(data.plan.accumulation):
            with torch.autocast(hardware.accelerator, dtype, enabled=dtype != torch.float32):
                loss = model.loss(*(tensor.to(hardware.device) for tensor in data.training[index][:3]))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return time.perf_counter() - started

    step()  # the first step allocates
    return step
