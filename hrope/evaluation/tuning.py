"""`tune=`: take each model at the value of a setting that gave the model its lowest validation loss.

The choice reads only the validation loss that training wrote to run.json, so it cannot see the test split.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.core.seeds import digest
from hrope.runs.differences import PRESETS, in_short, partition, sort_key, varying
from hrope.runs.folder import Manifest, read_manifest
from hrope.runs.identity import describe
from hrope.runs.run import Run

# These settings make another model, or validate it on other windows, so no search runs over them.
_NEVER_TUNED = {"model.scheme", "model.encoding.class", "model.encoding.source", "model.context", "validation_windows"}
_FRESH_SEEDS = 2  # the fewest that give a verdict


class Candidate:
    """The runs of one model at one value of the tuned settings."""

    def __init__(self, values: dict[str, Any], manifests: Mapping[Path, Manifest], at_best: bool) -> None:
        self.values = values  # by key
        self.name = _name(values)
        self.folders = list(manifests)
        self.losses: dict[int, float] = {}  # the validation loss by seed; infinite where the run diverged
        for manifest in manifests.values():
            loss = manifest.best_validation_loss if at_best else manifest.last_validation_loss
            if manifest.has_diverged:
                self.losses.setdefault(manifest.config.seed, math.inf)
            elif manifest.status == "finished" and loss is not None:
                self.losses.setdefault(manifest.config.seed, loss)
        self.diverged = sorted(seed for seed, loss in self.losses.items() if math.isinf(loss))
        self.unfinished = sorted({manifest.config.seed for manifest in manifests.values()} - self.losses.keys())


def _name(values: dict[str, Any], hidden: tuple[str, ...] = ()) -> str:
    """A name such as "optim.lr=0.003", without the keys that begin with one of `hidden`."""
    return ", ".join(f"{key}={in_short(value)}" for key, value in values.items() if not key.startswith(hidden))


class Search:
    """The candidates of one model on one corpus or task. A `Study` replaces both names by the labels of the report."""

    def __init__(self, model: str, corpus: str, candidates: list[Candidate]) -> None:
        self.model = model
        self.corpus = corpus
        self.candidates = candidates  # by value
        self.tried = [candidate for candidate in candidates if candidate.losses]

        # The values are compared on the seeds that all of them have, so that none wins by being spared a hard seed.
        self.seeds = (
            sorted(set.intersection(*(set(candidate.losses) for candidate in self.tried))) if self.tried else []
        )
        if self.tried and not self.seeds:
            seeds = "; ".join(f"{candidate.name} has {sorted(candidate.losses)}" for candidate in self.tried)
            raise HropeError(
                f"The values of {model} on {corpus} cannot be compared, since no seed is finished at all of them: "
                f"{seeds}. Train one seed at every value, or leave some runs out of runs=."
            )

        # Several candidates may tie for the lowest loss. If all have diverged, there is no best candidate.
        lowest_loss = min(map(self.loss, self.tried), default=math.inf)
        self.choose([candidate for candidate in self.tried if self.loss(candidate) == lowest_loss < math.inf])

    def choose(self, winners: list[Candidate]) -> None:
        self.lowest = winners
        self.best = max(self.lowest, key=lambda candidate: len(candidate.losses), default=None)
        self.measured_seeds = []
        self.edges = {}  # by key, "lowest" or "highest" where the best value is at that end of the grid
        if not self.best:
            return

        # The best value won partly by the luck of the search's seeds, so fresh seeds replace those where they can.
        finished = sorted(self.best.losses.keys() - self.best.diverged)
        fresh = [seed for seed in finished if seed not in self.seeds]
        self.measured_seeds = fresh if len(fresh) >= _FRESH_SEEDS else finished
        for key, value in self.best.values.items():
            grid = {candidate.values[key] for candidate in self.tried if is_number(candidate.values[key])}
            # Zero is no edge, since nothing lies below it.
            if is_number(value) and value and len(grid) > 1 and value in (min(grid), max(grid)):
                self.edges[key] = "lowest" if value == min(grid) else "highest"

    def loss(self, candidate: Candidate) -> float:
        """A candidate's mean validation loss over the seeds of the search."""
        return fmean(candidate.losses[seed] for seed in self.seeds) if candidate.losses else math.nan

    def status(self, candidate: Candidate) -> str:
        if not candidate.losses:
            return "unfinished"
        return "diverged" if math.isinf(self.loss(candidate)) else "ok"

    def caveats(self, of_edges: bool = True) -> Iterator[str]:
        who = f"{self.model} on {self.corpus}"
        best = self.best
        if waiting := [candidate.name for candidate in self.candidates if candidate.unfinished]:
            yield f"the search of {who} is incomplete: it has unfinished runs at {' and '.join(waiting)}"
        if not best:
            yield f"the runs of {who} are left out, because it diverged or is unfinished at every value"
            return
        if len(self.tried) == 1:
            yield f"there was no search of {who}, which was trained only at {best.name}"
        elif set(self.seeds) & set(self.measured_seeds):
            yield (
                "seeds that chose a best value are measured too, which flatters it: "
                f"{_FRESH_SEEDS} or more fresh seeds at that value would replace them"
            )
        if of_edges:
            for key, end in self.edges.items():
                yield f"the best {key} of {who} is the {end} that was tried, so a better one may lie beyond the grid"
        if len(self.lowest) > 1:
            tied = " and ".join(candidate.name for candidate in self.lowest)
            yield f"the search of {who} has no winner: {tied} tie, and {best.name} is taken"
        if best.diverged:
            yield f"the results of {who} show only the runs that survived: the seeds {best.diverged} diverged"


def is_number(value: object) -> bool:
    return type(value) in (int, float)  # a bool is none


def caveats_of(searches: Sequence[Search], split: str) -> list[str]:
    """What must be said beside a result that rests on these searches."""
    caveats = [caveat for search in searches for caveat in search.caveats()]
    if len({digest([[candidate.values for candidate in search.tried], len(search.seeds)]) for search in searches}) > 1:
        corpora = " and ".join(dict.fromkeys(search.corpus for search in searches))
        caveats.append(f"the models on {corpora} were not searched equally: give all the same values and as many seeds")
    if searches and split != "test":
        caveats.append(
            f"split={split} measures the text that chose the best values, which flatters them: use split=test"
        )
    return list(dict.fromkeys(caveats))


def tune(runs: list[Run], left_out: Iterable[str], settings: EvaluateSettings) -> tuple[list[Run], list[Search]]:
    """The runs to measure, and the searches that chose them. The folders that are `left_out` take part in a search."""
    manifests = {run.folder: run.manifest for run in runs}
    for folder in map(Path, left_out):
        with suppress(HropeError):  # a folder without a run.json belongs to no search
            manifests[folder] = read_manifest(folder)
    searches = find_searches(manifests, settings.tuned, at_best=settings.main_checkpoint == "best")
    chosen = []
    for run in runs:
        for search in searches:
            if search.best and run.folder in search.best.folders and run.seed in search.measured_seeds:
                run.description = replace(run.description, tuned=tuple(search.best.values))
                chosen.append(run)
    if not chosen:
        raise HropeError("No model has a usable run at its best value. hrope-runs shows which failed or are damaged.")
    return chosen, searches


def find_searches(manifests: Mapping[Path, Manifest], names: Sequence[str], at_best: bool = False) -> list[Search]:
    """A search for each set of runs that differ only in their seed and in the settings `names`, or those below them.

    `at_best` compares the runs' best validation losses in place of their last.
    """
    described = {folder: describe(manifest) for folder, manifest in manifests.items()}
    tables = {folder: own.presets | own.settings for folder, own in described.items()}
    everything = [key for key in varying(list(tables.values())) if key not in _NEVER_TUNED]
    free = [key for key in everything if any(_is_below(key, name) for name in names)]

    def model_of(folder: Path) -> str:
        own = described[folder]
        fixed = {key: value for key, value in own.settings.items() if key not in free and value is not None}
        return digest([own.role, own.training_fingerprint, fixed])

    models = partition(manifests, model_of)
    # A setting that only sets one model apart from another was not searched, so it still makes them not comparable.
    searched = {key for folders in models for key in varying([tables[folder] for folder in folders])}
    keys = [key for key in free if key in searched]
    for name in names:
        if not any(_is_below(key, name) for key in keys):
            raise HropeError(
                f"tune={name}: no model has runs at two values of that, with all its other settings equal. Train some, "
                "as with -m optim.lr=0.001,0.003,0.01. "
                f"The runs differ in: {', '.join(everything) or 'their seeds at most'}."
            )

    given_by_presets = tuple(start for key in keys for start in PRESETS.get(key, ()))
    searches = []
    for folders in models:
        candidates = []
        for seeds in partition(folders, lambda folder: digest(described[folder].settings)):
            values = {key: tables[seeds[0]].get(key) for key in keys}
            candidates.append(Candidate(values, {folder: manifests[folder] for folder in seeds}, at_best))
        candidates.sort(key=lambda candidate: list(map(sort_key, candidate.values.values())))
        # A recipe or a scale stands for the settings that it gives, unless two candidates would then have one name.
        if len({_name(candidate.values, given_by_presets) for candidate in candidates}) == len(candidates):
            for candidate in candidates:
                candidate.name = _name(candidate.values, given_by_presets)
        searches.append(Search(described[folders[0]].model, manifests[folders[0]].config.corpus.name, candidates))
    return searches


def _is_below(key: str, name: str) -> bool:
    """Whether `tune=<name>` covers a setting: as the setting itself, as its prefix, or as a preset that gives it."""
    name = name.removeprefix("trainer.")
    return key == name or key.startswith((f"{name}.", *PRESETS.get(name, ())))
