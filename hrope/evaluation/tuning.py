"""`tune=`: take each model at the value of a setting that gave it the lowest validation loss.

The choice reads only the validation loss that training wrote to run.json, so it cannot see the test split.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.core.seeds import digest
from hrope.runs.differences import PRESETS, partition, sort_key, varying
from hrope.runs.identity import describe, in_short
from hrope.runs.manifest import Manifest, read_manifest
from hrope.runs.run import Run

# These make another model, or validate it on other windows, so no search runs over them.
_NEVER_TUNED = {"model.scheme", "model.encoding.class", "model.encoding.source", "model.context", "validation_windows"}
_FRESH_SEEDS = 2  # the fewest that give a verdict


@dataclass(eq=False)
class Trial:
    """One model at one value of the tuned settings."""

    name: str  # such as "optim.lr=0.003"
    values: dict[str, Any]  # by key
    losses: dict[int, float]  # the validation loss by seed; infinite where the run diverged
    unfinished: list[int]  # the seeds whose runs have no loss yet
    folders: list[Path]

    @property
    def diverged(self) -> list[int]:
        return sorted(seed for seed, loss in self.losses.items() if math.isinf(loss))


@dataclass(eq=False)
class Search:
    """The trials of one model on one corpus or task. A `Study` gives it the report's names for both."""

    model: str
    corpus: str
    trials: list[Trial]  # by value

    @property
    def tried(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.losses]

    @cached_property
    def seeds(self) -> list[int]:
        """The seeds on which the values are compared: those that all of them have."""
        return sorted(set.intersection(*(set(trial.losses) for trial in self.tried))) if self.tried else []

    def loss(self, trial: Trial) -> float:
        return fmean(trial.losses[seed] for seed in self.seeds) if trial.losses else math.nan

    def status(self, trial: Trial) -> str:
        return "unfinished" if not trial.losses else "diverged" if math.isinf(self.loss(trial)) else "ok"

    @cached_property
    def lowest(self) -> list[Trial]:
        """The trials with the lowest loss: one, or several in a tie, or none if all diverged."""
        low = min(map(self.loss, self.tried), default=math.inf)
        return [trial for trial in self.tried if self.loss(trial) == low < math.inf]

    @property
    def best(self) -> Trial | None:
        return max(self.lowest, key=lambda trial: len(trial.losses), default=None)

    @cached_property
    def measured_seeds(self) -> list[int]:
        """The best value won partly by the luck of the search's seeds, so fresh seeds replace those where they can."""
        finished = sorted(self.best.losses.keys() - self.best.diverged) if self.best else []
        fresh = [seed for seed in finished if seed not in self.seeds]
        return fresh if len(fresh) >= _FRESH_SEEDS else finished

    @cached_property
    def edges(self) -> dict[str, str]:
        """By key, "lowest" or "highest" where the best value is at that end of the grid. Nothing lies below zero."""
        edges = {}
        for key, best in self.best.values.items() if self.best else ():
            grid = {trial.values[key] for trial in self.tried if type(trial.values[key]) in (int, float)}
            if type(best) in (int, float) and best and len(grid) > 1 and best in (min(grid), max(grid)):
                edges[key] = "lowest" if best == min(grid) else "highest"
        return edges

    def caveats(self, of_edges: bool = True) -> Iterator[str]:
        who, best = f"{self.model} on {self.corpus}", self.best
        if waiting := [trial.name for trial in self.trials if trial.unfinished]:
            yield f"the search of {who} is incomplete: it has unfinished runs at {' and '.join(waiting)}"
        if best is None:
            yield f"the runs of {who} are left out, because it diverged or is unfinished at every value"
            return
        if len(self.tried) == 1:
            yield f"there was no search of {who}, which was trained only at {best.name}"
        elif set(self.seeds) & set(self.measured_seeds):
            yield (
                "seeds that chose a best value are measured too, which flatters it: "
                f"{_FRESH_SEEDS} or more fresh seeds at that value would replace them"
            )
        for key, end in self.edges.items() if of_edges else ():
            yield f"the best {key} of {who} is the {end} that was tried, so a better one may lie beyond the grid"
        if len(self.lowest) > 1:
            tied = " and ".join(trial.name for trial in self.lowest)
            yield f"the search of {who} has no winner: {tied} tie, and {best.name} is taken"
        if best.diverged:
            yield f"the results of {who} show only the runs that survived: the seeds {best.diverged} diverged"


def caveats_of(searches: Sequence[Search], split: str) -> list[str]:
    """What must be said beside a result that rests on these searches."""
    found = [caveat for search in searches for caveat in search.caveats()]
    if len({digest([[trial.values for trial in s.tried], len(s.seeds)]) for s in searches}) > 1:
        corpora = " and ".join(dict.fromkeys(search.corpus for search in searches))
        found.append(f"the models on {corpora} were not searched equally: give all the same values and as many seeds")
    if searches and split != "test":
        found.append(f"split={split} measures the text that chose the best values, which flatters them: use split=test")
    return list(dict.fromkeys(found))


def tune(runs: list[Run], left_out: Iterable[str], settings: EvaluateSettings) -> tuple[list[Run], list[Search]]:
    """The runs to measure, and the searches that chose them. The runs that are `left_out` take part in the search."""
    manifests = {run.folder: run.manifest for run in runs}
    for folder in map(Path, left_out):
        with suppress(HropeError):  # without a run.json it belongs to no search, and is only listed as left out
            manifests[folder] = read_manifest(folder)
    searches = find_searches(manifests, settings.tuned, at_best=settings.main_checkpoint == "best")
    best = {folder: search for search in searches if search.best for folder in search.best.folders}
    chosen = [run for run in runs if run.folder in best and run.seed in best[run.folder].measured_seeds]
    if not chosen:
        raise HropeError("No model has a usable run at its best value. hrope-runs shows which failed or are damaged.")
    for run in chosen:
        run.description = replace(run.description, tuned=tuple(best[run.folder].trials[0].values))
    return chosen, searches


def find_searches(manifests: Mapping[Path, Manifest], names: Sequence[str], at_best: bool = False) -> list[Search]:
    """A search for each set of runs that differ only in their seed and in the settings `names`, or those below them.

    `at_best` compares the runs' best validation losses in place of their last.
    """
    described = {folder: describe(manifest) for folder, manifest in manifests.items()}
    tables = {folder: own.presets | own.settings for folder, own in described.items()}
    everything = [key for key in varying(list(tables.values())) if key not in _NEVER_TUNED]
    below = {name: [key for key in everything if _is_below(key, name)] for name in names}
    free = {key for keys in below.values() for key in keys}

    def model(folder: Path) -> str:
        own = described[folder]
        fixed = {key: value for key, value in own.settings.items() if key not in free and value is not None}
        return digest([own.role, own.training_fingerprint, fixed])

    models = partition(manifests, model)
    # A setting that only sets one model apart from another was not searched, so it still makes them not comparable.
    searched = {key for folders in models for key in varying([tables[folder] for folder in folders])}
    keys = [key for key in everything if key in free & searched]
    for name in (name for name in names if not searched.intersection(below[name])):
        raise HropeError(
            f"tune={name}: no model has runs at two values of that, with all its other settings equal. Train some, as "
            f"with -m optim.lr=0.001,0.003,0.01. The runs differ in: {', '.join(everything) or 'their seeds at most'}."
        )

    def search(folders: list[Path]) -> Search:
        parts = partition(folders, lambda folder: digest(described[folder].settings))
        parts.sort(key=lambda part: [sort_key(tables[part[0]].get(key)) for key in keys])
        values = [{key: tables[part[0]].get(key) for key in keys} for part in parts]
        trials = [
            _trial(name, own, {folder: manifests[folder] for folder in part}, at_best)
            for name, own, part in zip(_names(values), values, parts, strict=True)
        ]
        found = Search(described[folders[0]].model, manifests[folders[0]].config.corpus.name, trials)
        if found.tried and not found.seeds:
            seeds = "; ".join(f"{trial.name} has {sorted(trial.losses)}" for trial in found.tried)
            raise HropeError(
                f"The values of {found.model} on {found.corpus} cannot be compared, since no seed is finished at all "
                f"of them: {seeds}. Train one seed at every value, or leave some runs out of runs=."
            )
        return found

    return list(map(search, models))


def _is_below(key: str, name: str) -> bool:
    name = name.removeprefix("trainer.")
    return key == name or key.startswith((f"{name}.", *PRESETS.get(name, ())))


def _names(values: list[dict[str, Any]]) -> list[str]:
    """A name for each trial. A recipe or a scale stands for the settings that it gives, unless that is ambiguous."""
    given = tuple(start for preset in PRESETS.keys() & values[0].keys() for start in PRESETS[preset])
    short, full = (
        [", ".join(f"{k}={in_short(v)}" for k, v in own.items() if not k.startswith(hidden)) for own in values]
        for hidden in (given, ())
    )
    return short if len(set(short)) == len(short) else full


def _trial(name: str, values: dict[str, Any], manifests: Mapping[Path, Manifest], at_best: bool) -> Trial:
    losses: dict[int, float] = {}
    for manifest in manifests.values():
        loss = manifest.best_validation_loss if at_best else manifest.last_validation_loss
        if manifest.has_diverged:
            losses.setdefault(manifest.config.seed, math.inf)
        elif manifest.status == "finished" and loss is not None:
            losses.setdefault(manifest.config.seed, loss)
    unfinished = {manifest.config.seed for manifest in manifests.values()} - losses.keys()
    return Trial(name, values, losses, sorted(unfinished), list(manifests))
