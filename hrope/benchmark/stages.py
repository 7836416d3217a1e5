"""The benchmark's training: its cost, the search of learning rates, and the fresh seeds."""

import logging
import math

from hrope.benchmark.plan import SEARCH_SEED, Entry, is_over
from hrope.benchmark.timing import seconds_left
from hrope.core.errors import HropeError
from hrope.launch.side_by_side import room_for, train_all
from hrope.training.plan import Job

log = logging.getLogger("hrope")


def cost(entries: list[Entry]) -> str:
    """Say what is left to train, and how long that will take on this machine."""
    first, arms = entries[0], dict.fromkeys(entry.arm.name for entry in entries)
    rates, seeds = (", ".join(f"{value:g}" for value in values) for values in (first.learning_rates, first.seeds))
    runs, left = len(entries) * (len(first.learning_rates) + len(first.seeds)), sum(e.runs_left() for e in entries)
    at_once = max(1, min(left, *(room_for(entry.settings) for entry in entries)))
    minutes = math.ceil(seconds_left(entries) / at_once / 60)
    to_do = f"{left} are left to train, {at_once} at a time: about {minutes} minute(s)" if left else "none is left"
    return (
        f"Arms: {'; '.join(arms)}.\n"
        f"Each is trained on {', '.join(dict.fromkeys(entry.corpus for entry in entries))}: at the learning rates "
        f"{rates} with the seed {SEARCH_SEED}, then at the best of those with the seeds {seeds}.\n"
        f"Of these {runs} runs in {first.settings.run_root}, {to_do}."
    )


def train(entries: list[Entry]) -> None:
    _train_stage("Searching the learning rates", [(entry, job) for entry in entries for job in entry.search])
    _train_stage("Training the fresh seeds", [(entry, job) for entry in entries for job in entry.fresh()])


def _train_stage(title: str, jobs: list[tuple[Entry, Job]]) -> None:
    for _, job in jobs:
        if job.is_finished():
            job.reuse()
    if not (left := [(entry, job) for entry, job in jobs if not is_over(job)]):
        return
    log.info("%s", title)
    left.sort(key=lambda pair: bool(pair[1].settings.task))  # the long runs on text first, so that all end together
    names = [f"{e.arm.name} on {e.corpus}, optim.lr={j.settings.optim.lr:g} seed={j.settings.seed}" for e, j in left]
    outcomes, signal = train_all([(name, job.settings) for name, (_, job) in zip(names, left, strict=True)])
    if signal:
        log.info("Interrupted. The same command continues from what was saved.")
        raise SystemExit(128 + signal)
    for name, (_, job), outcome in zip(names, left, outcomes, strict=True):
        if not is_over(job):
            raise HropeError(f"The benchmark has stopped, and keeps its finished runs. {name}: {outcome.detail}")
