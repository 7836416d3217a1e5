"""What a benchmark trains: each arm on each task and corpus, first in a search and then at fresh seeds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, product
from operator import getitem
from typing import Any

import pandas as pd
import torch

from hrope.analyses.task import SOLVED, accuracy_at_twice_the_size
from hrope.config import TrainSettings
from hrope.core.errors import HropeError, log
from hrope.core.settings import parse_settings
from hrope.encodings.build import encoding_maker, shape_of
from hrope.evaluation.groups import DisplayNames
from hrope.evaluation.tuning import Candidate, Search
from hrope.runs.folder import Manifest, read_manifest
from hrope.runs.run import load_run
from hrope.training.plan import Job, plan_job
from hrope.training.sweep import Sweep

SEARCH_SEEDS = 100, 101, 102
_LARGE_GRID = 12  # among this many values on a task, one seed would choose by luck, so the search gets all three
LEARNING_RATE = "optim.lr"
_ROPES_BASE = "model.axes.token.base"

Values = dict[str, Any]  # of some settings, by their dotted keys


@dataclass(frozen=True)
class Arm:
    """An encoding in the benchmark: the baseline, one that the user has named, or the control of such a one."""

    name: str
    overrides: list[str]  # the overrides of `train.py` that choose it
    searched: Values  # for each setting besides the learning rate, the values to try
    control: str = ""  # the name of the arm that reads random boundaries in place of this arm's
    is_control: bool = False

    @property
    def built_in(self) -> str:
        """The arm's name in the leaderboard, if it is a built-in encoding with no setting changed."""
        key, _, name = self.overrides[0].partition("=")
        return name if key == "model" and len(self.overrides) == 1 else ""


@dataclass(frozen=True)
class Entry:
    """One arm on one task or corpus. Its `settings` leave the searched values and the seed open.

    In a list of entries, the baseline comes first on each task and corpus.
    """

    arm: Arm
    settings: TrainSettings
    overrides: list[str]  # those of `train.py` that give the settings
    grid: list[Values]  # the values to try. A single point needs no search
    seeds: list[int]
    labels: DisplayNames
    published: pd.DataFrame  # the leaderboard's lines for this task or corpus; none if the trial has other settings
    twin_of: str = ""  # see `twin`

    @cached_property
    def first_job(self) -> Job:
        """A job that stands for all of this entry's, in its size and its speed."""
        return self._job(self.grid[0], SEARCH_SEEDS[0])

    @property
    def corpus(self) -> str:
        """The name that the report gives its corpus or task."""
        return self.labels(self.first_job.store.info.settings.name)

    @cached_property
    def _jobs_of_grid(self) -> list[list[Job]]:
        """For each point of the grid, a job for each seed of the search."""
        seeds = SEARCH_SEEDS if self.settings.task and len(self.grid) >= _LARGE_GRID else SEARCH_SEEDS[:1]
        return [[self._job(values, seed) for seed in seeds] for values in self.grid]

    @property
    def search_jobs(self) -> list[Job]:
        return list(chain(*self._jobs_of_grid)) if len(self.grid) > 1 else []

    @cached_property
    def search(self) -> Search:
        """The outcome of the search, once its jobs are over. The lowest validation loss wins.

        That loss says little among values that all solve a task. There the accuracy at twice the size decides.
        """
        candidates = []
        solving = []
        for values, jobs in zip(self.grid, self._jobs_of_grid, strict=True):
            manifests = {job.folder: read_manifest(job.folder) for job in jobs}
            candidates.append(Candidate(values, manifests, at_best=False))
            if all(map(_has_solved, manifests.values())):
                solving.append(candidates[-1])
        search = Search(self.arm.name, self.corpus, candidates)
        if len(solving) > 1:
            solving.sort(key=search.loss)  # which decides a tie
            search.choose([max(solving, key=_accuracy_further_out)])
        search.measured_seeds = self.seeds
        return search

    @property
    def chosen(self) -> Values:
        """The values for the fresh seeds. There are none if every run of the search has diverged."""
        if not self.search_jobs:
            return self.grid[0]
        return self.search.best.values if self.search.best else {}

    @cached_property
    def fresh_jobs(self) -> list[Job]:
        return [self._job(self.chosen, seed) for seed in self.seeds] if self.chosen else []

    def runs_left(self) -> int:
        if searching := sum(not _is_over(job) for job in self.search_jobs):
            return searching + len(self.seeds)
        return sum(not _is_over(job) for job in self.fresh_jobs)

    def twin(self, rope: "Entry") -> "Entry | None":
        """Plain RoPE at this entry's base and learning rate, if the entry is a user's encoding that rotates as RoPE.

        RoPE's search has only a few bases, so it may miss the very values that an encoding has brought along.
        A win must therefore also be one over this twin, which a mere change of the base cannot be.
        """
        model = self.fresh_jobs[0].settings.model
        if self.arm.built_in or not model.encoding or rope.arm.built_in != "rope":
            return None
        frequencies = encoding_maker(model)(shape_of(model)).frequencies().get("token", torch.empty(0))
        if len(frequencies) < 2 or not 0 < frequencies[1] <= frequencies[0]:
            return None
        # Plane k of n has the frequency base ** (-k / n).
        ratio = float(frequencies[0]) / float(frequencies[1])
        base = float(f"{ratio ** (model.head_dim // 2):.5g}")
        arm = replace(rope.arm, name=f"{rope.arm.name} as in {self.arm.name}", is_control=True)
        values = {LEARNING_RATE: self.chosen[LEARNING_RATE], _ROPES_BASE: base}
        return replace(rope, arm=arm, grid=[values], twin_of=self.arm.name)

    def _job(self, values: Values, seed: int) -> Job:
        settings: Any = self.settings.model_dump() | {"seed": seed}
        for key, value in values.items():
            *path, last = key.split(".")
            reduce(getitem, path, settings)[last] = value
        return plan_job(parse_settings(TrainSettings, settings))


def grid_of(choices: Values) -> list[Values]:
    """Every combination of the listed values."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def as_overrides(values: Values) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def _has_solved(run: Manifest) -> bool:
    return run.status == "finished" and (run.last_validation_accuracy or 0) >= SOLVED


def _accuracy_further_out(candidate: Candidate) -> float:
    return sum(accuracy_at_twice_the_size(load_run(folder, allow_code=True)) for folder in candidate.folders)


def _is_over(job: Job) -> bool:
    """Whether a job has finished or diverged. A divergence is a result, so it is not tried again."""
    manifest = job.earlier_manifest()
    return manifest is not None and (manifest.has_diverged or job.is_finished())


def train(entries: list[Entry], launch: Callable[[Sweep], None]) -> None:
    """Train what is left of the search as one sweep, and then the fresh seeds as another."""
    _train_stage("Searching", [(entry, job) for entry in entries for job in entry.search_jobs], launch)
    _train_stage("Training the fresh seeds", [(entry, job) for entry in entries for job in entry.fresh_jobs], launch)


def _train_stage(title: str, jobs: list[tuple[Entry, Job]], launch: Callable[[Sweep], None]) -> None:
    left = {}
    # The long runs on text come first, so that all cores end together.
    for entry, job in sorted(jobs, key=lambda pair: bool(pair[1].settings.task)):
        if job.is_finished():
            job.reuse()
        elif not _is_over(job):
            left[f"{entry.arm.name} on {entry.corpus}, seed {job.settings.seed} ({job.identity})"] = job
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
