"""The models of one evaluation in their groups and pairs, and the measurements that analyses read of them."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from data_modules.build.cache import cache_root
from hrope.config import EvaluateSettings
from hrope.core.errors import unknown_choice
from hrope.core.seeds import derive_seed
from hrope.evaluation.groups import Group, Labels, form_groups, form_pairs
from hrope.evaluation.measurement import Arrays, Measurement, Sample, Task
from hrope.evaluation.tables import sentence
from hrope.evaluation.tuning import Search, caveats_of
from hrope.evaluation.variants import form_comparisons
from hrope.model.subject import Subject
from hrope.runs.differences import partition
from hrope.runs.run import Run
from hrope.stats.intervals import Sampling, resampling_units


class Study:
    """`data(subject, measurement)` gives the arrays of a measurement, from the disk if they are there."""

    def __init__(self, subjects: list[Subject], settings: EvaluateSettings, searches: Sequence[Search] = ()) -> None:
        self.settings = settings
        self.labels = Labels(settings.labels, settings.compared)
        self.groups = form_groups(subjects, self.labels)
        self.pairs, self.notices = form_pairs(self.groups)
        self.comparisons, without_baseline = form_comparisons(self.groups, settings, self.labels)
        if unknown := self.labels.names.keys() - self.labels.known:
            raise unknown_choice("key in labels", min(unknown), self.labels.known)
        self.notices += without_baseline
        self._searches = {folder: search for search in searches for trial in search.trials for folder in trial.folders}
        self.searches = self._named(searches)
        self.data: Callable[..., Arrays] = lru_cache(maxsize=48)(self._data)
        self._samples: dict[int, Sample] = {}
        self._optimistic: set[str] = set()
        # Models that could be compared see the same windows, even if their scales' defaults differ.
        for peers in partition(self.groups, lambda group: (group.corpus, group.first.context)):
            members = [subject for group in peers for subject in group.subjects]
            sample = Sample(
                settings.split,
                _limit(settings.max_windows, [s.defaults.max_windows for s in members]),
                _limit(settings.max_documents, [s.defaults.max_documents for s in members]),
            )
            self._samples |= dict.fromkeys(map(id, members), sample)

    def _named(self, searches: Sequence[Search]) -> list[Search]:
        """The searches under their groups' names and in their order, then those that have no group."""
        named = []
        for group in self.groups:
            for search in self._searches_of([group]):
                search.corpus, search.model = group.key
                named.append(search)
        for search in (others := [search for search in searches if search not in named]):
            if search.best:
                self.notify(f"{search.model} on {search.corpus} is left out: no run at {search.best.name} is usable.")
        for peers in partition(named + others, lambda search: search.corpus):
            for caveat in caveats_of(peers, self.settings.split):
                self.notify(sentence(caveat))
        return named + others

    def _searches_of(self, groups: Iterable[Group]) -> list[Search]:
        folders = (subject.folder for group in groups for subject in group.subjects if isinstance(subject, Run))
        return list(dict.fromkeys(self._searches[folder] for folder in folders if folder in self._searches))

    def search_caveats(self, groups: Iterable[Group]) -> list[str]:
        """Under `tune=`, what must be said beside a result about these groups."""
        return caveats_of(self._searches_of(groups), self.settings.split)

    def where(self, applies: Callable[[Subject], bool]) -> "Study":
        """This study, with only the groups and pairs whose models all pass a test."""
        other = copy.copy(self)
        other.groups = [group for group in self.groups if applies(group.first)]
        other.pairs = [pair for pair in self.pairs if applies(pair.model.first) and applies(pair.control.first)]
        return other

    def with_subjects(self, replacements: Mapping[Subject, Subject]) -> "Study":
        """The same groups under the same labels, made of these subjects in place of those: at another checkpoint."""
        other = copy.copy(self)
        groups = (replace(g, subjects=[replacements[s] for s in g.subjects if s in replacements]) for g in self.groups)
        other.groups = [group for group in groups if group.subjects]
        other.pairs, _ = form_pairs(other.groups)
        self._samples |= {id(new): self._samples[id(old)] for old, new in replacements.items()}
        return other

    def task(self, subject: Subject, measurement: Measurement) -> Task:
        root = subject.measurements
        if not os.access(next(path for path in (root, *root.parents) if path.exists()), os.W_OK):
            root = cache_root(self.settings.cache_dir) / "measurements"
        return Task(subject, measurement, self._samples[id(subject)], root)

    def _data(self, subject: Subject, measurement: Measurement) -> Arrays:
        return self.task(subject, measurement).result()

    def sampling(self, group: Group, bootstrap: bool = True) -> Sampling:
        """The units of resampling: the documents' sources, or the documents where there are few sources."""
        sources = [document.source for document in self._samples[id(group.first)].documents(group.first)]
        units, optimistic = resampling_units(sources)
        if optimistic:
            self._optimistic.add(group.corpus)
            self.notify(
                f"The held-out documents of {group.corpus} are pieces of only {len(set(sources))} source(s), "
                "so their intervals are optimistic."
            )
        seed = derive_seed(self.settings.seed, "documents", group.first.corpus.info.fingerprint)
        return Sampling(units, self.settings.bootstrap_draws * bootstrap, seed)

    def is_optimistic(self, corpus: str) -> bool:
        return corpus in self._optimistic

    def notify(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


def _limit(told: int | str | None, defaults: list[int | None]) -> int | None:
    if told is None:
        return min((limit for limit in defaults if limit is not None), default=None)
    return told if isinstance(told, int) else None
