"""What a benchmark trains: each arm on each task and corpus, first in a search and then at fresh seeds.

The timing of training steps is here too, which gives the benchmark's cost and each arm's speed.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import TypeVar

import torch

from hrope.config import TrainSettings
from hrope.core.devices import choose_device
from hrope.core.errors import HropeError, log
from hrope.core.processes import Pool
from hrope.evaluation.groups import DisplayNames
from hrope.evaluation.tuning import find_searches
from hrope.stats.intervals import Estimate, across_seeds
from hrope.training.fit import build_parts
from hrope.training.hardware import DTYPES, choose_hardware, micro_batch_size
from hrope.training.optimizer import build_optimizer
from hrope.training.options import TrainerOptions
from hrope.training.plan import Job, plan_job
from hrope.training.sweep import Sweep

T = TypeVar("T")
SEARCH_SEED = 100
_TUNED = "optim.lr"
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 20
_SECONDS_FOR_EACH_ARM = 2
_OVERHEAD = 1.25  # a run's time over that of its bare steps: it also draws examples, validates and saves


@dataclass(frozen=True)
class Arm:
    """An encoding in the benchmark: RoPE, one that the user has named, or the random-label control of such a one."""

    name: str
    overrides: list[str]  # the overrides of `train.py` that choose it
    control: str = ""  # the name of the arm that reads random boundaries in place of this arm's
    is_control: bool = False


@dataclass(frozen=True)
class Entry:
    """One arm on one task or corpus. Its `settings` leave the learning rate and the seed open.

    In a list of entries, RoPE comes first on each task and corpus.
    """

    arm: Arm
    settings: TrainSettings
    learning_rates: list[float]
    seeds: list[int]
    labels: DisplayNames

    @cached_property
    def search(self) -> list[Job]:
        """A job for each learning rate, all at the search's own seed."""
        return [self._job(rate, SEARCH_SEED) for rate in self.learning_rates]

    @property
    def corpus(self) -> str:
        """The name that the report gives its corpus or task."""
        return self.labels(self.search[0].store.info.settings.name)

    def fresh(self) -> list[Job]:
        """A job for each fresh seed at the best learning rate. There are none until the search has found one."""
        if not all(map(_is_over, self.search)):
            return []
        manifests = {job.folder: manifest for job in self.search if (manifest := job.earlier_manifest())}
        best = find_searches(manifests, [_TUNED])[0].best
        return [self._job(best.values[_TUNED], seed) for seed in self.seeds] if best else []

    def runs_left(self) -> int:
        if searching := sum(not _is_over(job) for job in self.search):
            return searching + len(self.seeds)
        return sum(not _is_over(job) for job in self.fresh())

    def _job(self, rate: float, seed: int) -> Job:
        optim = self.settings.optim.model_copy(update={"lr": rate})
        return plan_job(self.settings.model_copy(update={"optim": optim, "seed": seed}))


def _is_over(job: Job) -> bool:
    """Whether a job has finished or diverged. A divergence is a result, so it is not tried again."""
    manifest = job.earlier_manifest()
    return manifest is not None and (manifest.has_diverged or job.is_finished())


def train(entries: list[Entry], launch: Callable[[Sweep], None]) -> None:
    """Train what is left of the search as one sweep, and then the fresh seeds as another."""
    _train_stage("Searching the learning rates", [(entry, job) for entry in entries for job in entry.search], launch)
    _train_stage("Training the fresh seeds", [(entry, job) for entry in entries for job in entry.fresh()], launch)


def _train_stage(title: str, jobs: list[tuple[Entry, Job]], launch: Callable[[Sweep], None]) -> None:
    left = {}
    # The long runs on text come first, so that all cores end together.
    for entry, job in sorted(jobs, key=lambda pair: bool(pair[1].settings.task)):
        if job.is_finished():
            job.reuse()
        elif not _is_over(job):
            left[f"{entry.arm.name} on {entry.corpus}, optim.lr={job.settings.optim.lr} seed={job.settings.seed}"] = job
    if not left:
        return
    log.info(title)
    sweep = Sweep([(name, job.settings) for name, job in left.items()])
    launch(sweep)
    if sweep.stop_signal:
        log.info("Interrupted. The same command continues from what was saved.")
        raise SystemExit(128 + sweep.stop_signal)
    for name, outcome in zip(left, sweep.outcomes, strict=True):
        if not _is_over(left[name]):
            raise HropeError(f"The benchmark has stopped, and keeps its finished runs. {name}: {outcome.detail}")


def cost(entries: list[Entry], at_once: Callable[[list[TrainSettings]], int]) -> list[str]:
    """Sentences that say what is left to train, and how long that takes at this machine's speed."""
    first = entries[0]
    arms = "; ".join(dict.fromkeys(entry.arm.name for entry in entries))
    corpora = ", ".join(dict.fromkeys(entry.corpus for entry in entries))
    rates = ", ".join(f"{rate:g}" for rate in first.learning_rates)
    seeds = ", ".join(map(str, first.seeds))
    runs = len(entries) * (len(first.learning_rates) + len(first.seeds))
    to_do = "none is left"
    if left := [entry.settings for entry in entries for _ in range(entry.runs_left())]:
        together = at_once(left)
        minutes = math.ceil(apart(_seconds_left, entries) / together / 60)
        to_do = f"{len(left)} are left to train, {together} at a time: about {minutes} minute(s)"
    has_control = any(entry.arm.control for entry in entries)
    return [
        f"Arms: {arms}." + (" Wherever one beats RoPE, its random-label control follows." if has_control else ""),
        f"Each is trained on {corpora}: at the learning rates {rates} with the seed {SEARCH_SEED}, then at the best "
        f"of those with the seeds {seeds}.",
        f"Of these {runs} runs in {first.settings.run_root}, {to_do}.",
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
    """Each arm's steps a second over RoPE's, with an interval over rounds in which all arms take a step in turn."""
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
    job = entry.search[0]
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
