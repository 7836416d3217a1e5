"""What a benchmark trains: each arm on each task and corpus, first in a search and then at fresh seeds."""

from dataclasses import dataclass
from functools import cached_property

from hrope.config import TrainSettings
from hrope.evaluation.tuning import find_searches
from hrope.training.plan import Job, plan_job

BASELINE = "rope"
SEARCH_SEED = 100
TUNED = "optim.lr"


@dataclass(frozen=True)
class Arm:
    """An encoding in the benchmark: RoPE, one that the user has named, or the random-label control of such a one."""

    name: str
    control: str = ""  # the arm that reads random boundaries in place of this one's
    is_control: bool = False


@dataclass(frozen=True, eq=False)
class Entry:
    """One arm on one task or corpus. Its `settings` leave the learning rate and the seed open."""

    arm: Arm
    settings: TrainSettings
    learning_rates: tuple[float, ...]
    seeds: tuple[int, ...]

    @cached_property
    def search(self) -> list[Job]:
        """A job for each learning rate, all at the search's own seed."""
        return [self._job(rate, SEARCH_SEED) for rate in self.learning_rates]

    @property
    def corpus(self) -> str:
        """The name of its corpus or task."""
        return self.search[0].store.info.settings.name

    def fresh(self) -> list[Job]:
        """A job for each fresh seed at the best learning rate. There are none until the search has found one."""
        if not all(map(is_over, self.search)):
            return []
        manifests = {job.folder: manifest for job in self.search if (manifest := job.earlier_manifest())}
        best = find_searches(manifests, [TUNED])[0].best
        return [self._job(best.values[TUNED], seed) for seed in self.seeds] if best else []

    def runs_left(self) -> int:
        if searching := sum(not is_over(job) for job in self.search):
            return searching + len(self.seeds)
        return sum(not is_over(job) for job in self.fresh())

    def _job(self, rate: float, seed: int) -> Job:
        optim = self.settings.optim.model_copy(update={"lr": rate})
        return plan_job(self.settings.model_copy(update={"optim": optim, "seed": seed}))


def is_over(job: Job) -> bool:
    """Whether a job has finished or diverged. A divergence is a result, so it is not tried again."""
    manifest = job.earlier_manifest()
    return manifest is not None and (manifest.has_diverged or job.is_finished())
