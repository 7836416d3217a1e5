"""Time training steps, for the benchmark's cost and for each arm's speed."""

import math
import os
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import TypeVar

import torch
from joblib.externals.loky import ProcessPoolExecutor

from hrope.benchmark.plan import BASELINE, Entry
from hrope.core.devices import choose_device
from hrope.core.processes import serve
from hrope.core.user_code import pinned_sources
from hrope.stats.intervals import Estimate, across_seeds
from hrope.training.hardware import DTYPES, choose_hardware, micro_batch_size
from hrope.training.optimizer import build_optimizer
from hrope.training.options import TrainerOptions
from hrope.training.parts import build_parts

T = TypeVar("T")
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_FOR_EACH_ARM = 3, 20, 2
_OVERHEAD = 1.25  # a run's time over that of its bare steps: it also draws examples, validates and saves


def _step_timer(entry: Entry) -> Callable[[], float]:
    """Return a function that takes one uncompiled training step of a new model, and gives its seconds."""
    job = entry.search[0]
    hardware = choose_hardware(job.settings)
    module, data = build_parts(job, micro_batch_size(job.settings, hardware, job.store.info.vocab_size), world_size=1)
    model, dtype = module.model.to(hardware.device).train(), DTYPES[hardware.precision]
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

    step()  # the first one allocates
    return step


def _apart(timed: Callable[[list[Entry]], T], entries: list[Entry]) -> T:
    """Time steps on a GPU in a process of their own, whose end gives the memory back to the jobs."""
    if choose_device(TrainerOptions.of(entries[0].settings).accelerator, "trainer.accelerator") == "cpu":
        return timed(entries)
    worker = ProcessPoolExecutor(1, initializer=serve, initargs=(os.getpid(), pinned_sources()))
    try:
        return worker.submit(timed, entries).result()
    finally:
        worker.shutdown(kill_workers=True)


def seconds_left(entries: list[Entry]) -> float:
    """How long the runs that are left would take, one after another."""
    return _apart(_seconds_left, entries)


def _seconds_left(entries: list[Entry]) -> float:
    seconds = 0.0
    for entry in entries:
        if runs := entry.runs_left():
            step = _step_timer(entry)
            seconds += runs * entry.settings.steps * median(step() for _ in range(_FEWEST_ROUNDS)) * _OVERHEAD
    return seconds


def speeds(entries: list[Entry]) -> dict[Entry, Estimate]:
    """Each arm's steps a second over RoPE's, with an interval over rounds in which all arms take a step in turn."""
    return dict(zip(entries, _apart(_speeds, entries), strict=True))


def _speeds(entries: list[Entry]) -> list[Estimate]:
    timers, rounds = {entry: _step_timer(entry) for entry in entries}, list[dict[Entry, float]]()
    rope = next(entry for entry in entries if entry.arm.name == BASELINE)
    while len(rounds) < _FEWEST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and sum(fmean(own.values()) for own in rounds) < _SECONDS_FOR_EACH_ARM
    ):
        rounds.append({entry: step() for entry, step in timers.items()})
    logs = [across_seeds([math.log(own[rope] / own[entry]) for own in rounds]) for entry in entries]
    return [Estimate(math.exp(log.value), math.exp(log.low), math.exp(log.high)) for log in logs]
