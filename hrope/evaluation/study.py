"""The models of one evaluation in their groups and pairs, and the measurements that the analyses read of them."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

from data_modules.build.cache import cache_root
from data_modules.heldout import SPLIT_CHOICES
from hrope.config import EvaluateSettings
from hrope.core.errors import unknown_choice
from hrope.core.seeds import derive_seed
from hrope.evaluation.groups import DisplayNames, Group, form_comparisons, form_groups, form_pairs, form_series, text_of
from hrope.evaluation.measurement import Arrays, Measurement, Request, Sample
from hrope.evaluation.tables import sentence
from hrope.evaluation.tuning import Search, caveats_of
from hrope.model.subject import Subject
from hrope.runs.differences import partition
from hrope.runs.run import Run
from hrope.stats.intervals import Sampling, resampling_units


class Study:
    """What an analysis works on: `groups`, `pairs`, and `data(subject, measurement)`, which gives the arrays."""

    def __init__(self, subjects: list[Subject], settings: EvaluateSettings, searches: Sequence[Search] = ()) -> None:
        self.subjects = subjects
        self.settings = settings
        self.labels = DisplayNames(settings.labels, settings.compared)
        self.groups = form_groups(subjects, self.labels)
        self._baseline = (settings.baseline or "rope") if settings.trend else None
        models = {subject.description.model for subject in subjects}
        if settings.trend and settings.baseline and settings.baseline not in models:
            raise unknown_choice("baseline", settings.baseline, models)
        self.pairs, self.notices = form_pairs(self.groups, self._baseline)
        self.series = form_series(self.pairs, settings.trended, self.labels) if settings.trend else []
        self.comparisons, without_baseline = form_comparisons(self.groups, settings, self.labels)
        self.notices += without_baseline
        self.labels.refuse_unused()
        self.optimistic: set[str] = set()  # the corpora whose documents come from too few sources
        self.data: Callable[..., Arrays] = lru_cache(maxsize=48)(lambda *what: self.request(*what).result())

        # Under `tune=`, each group's search takes the group's labels and its place. The other searches come last.
        self._search_of = {
            folder: search for search in searches for candidate in search.candidates for folder in candidate.folders
        }
        for group in self.groups:
            for search in self._searches_of([group]):
                search.corpus, search.model = group.key
        self.searches = self._searches_of(self.groups)
        for search in searches:
            if search not in self.searches:
                self.searches.append(search)
                if search.best:
                    self.notify(
                        f"{search.model} on {search.corpus} is left out: no run at {search.best.name} is usable."
                    )
        for peers in partition(self.searches, lambda search: search.corpus):
            for caveat in caveats_of(peers, settings.split):
                self.notify(sentence(caveat))

    def notify(self, notice: str) -> None:
        """Add a warning to the report, once."""
        if notice not in self.notices:
            self.notices.append(notice)

    def _searches_of(self, groups: Iterable[Group]) -> list[Search]:
        folders = [run.folder for group in groups for run in group.subjects if isinstance(run, Run)]
        return list(dict.fromkeys(filter(None, map(self._search_of.get, folders))))

    def search_caveats(self, groups: Iterable[Group]) -> list[str]:
        """Under `tune=`, what must be said beside a result about these groups."""
        return caveats_of(self._searches_of(groups), self.settings.split)

    def share_documents(self) -> None:
        """Where a held-out document repeats one model's training text, leave it out for all the models."""
        with_text = [group for group in self.groups if group.first.has_corpus]
        for peers in partition(with_text, lambda group: text_of(group.first)):
            subjects = [subject for group in peers for subject in group.subjects]
            left_out = {name for subject in subjects for name in subject.corpus.left_out}
            for subject in subjects:
                subject.corpus = subject.corpus.without(left_out)
            info = subjects[0].corpus.info
            for split in SPLIT_CHOICES[self.settings.split]:
                when_built = info.repeats.get(split, 0)
                if count := when_built + sum(name.startswith(f"{split}/") for name in left_out):
                    self.notify(
                        f"Left out {count:,} of the {when_built + info.splits[split].documents:,} {split} documents of "
                        f"{peers[0].corpus} for every model, because they repeat training text."
                    )

    def where(self, applies: Callable[[Subject], bool]) -> "Study":
        """This study, with only the groups and pairs whose models all pass a test."""
        other = copy.copy(self)
        other.groups = [group for group in self.groups if applies(group.first)]
        other.pairs = [pair for pair in self.pairs if applies(pair.model.first) and applies(pair.control.first)]
        return other

    def alone(self, group: Group) -> "Study":
        """This study, with only one group and so without pairs."""
        return self.where(lambda subject: subject is group.first)

    def with_subjects(self, replacements: Mapping[Subject, Subject]) -> "Study":
        """This study under the same labels, with each subject replaced or else left out: for another checkpoint."""
        other = copy.copy(self)
        other.groups = []
        for group in self.groups:
            if subjects := [replacements[subject] for subject in group.subjects if subject in replacements]:
                other.groups.append(Group(*group.key, subjects))
        other.pairs, _ = form_pairs(other.groups, self._baseline)
        return other

    def _sample(self, subject: Subject) -> Sample:
        """The windows of a subject. Models that could be compared see the same, even if their scales' limits differ."""
        peers = [
            other.defaults
            for other in self.subjects
            if text_of(other) == text_of(subject) and other.context == subject.context
        ]
        return Sample(
            self.settings.split,
            _limit(self.settings.max_windows, [peer.max_windows for peer in peers]),
            _limit(self.settings.max_documents, [peer.max_documents for peer in peers]),
        )

    def request(self, subject: Subject, measurement: Measurement) -> Request:
        """A measurement is kept beside its run, or in the cache if the run's folder is read-only."""
        root = subject.measurements
        if not os.access(next(path for path in (root, *root.parents) if path.exists()), os.W_OK):
            root = cache_root(self.settings.cache_dir) / "measurements"
        return Request(subject, measurement, self._sample(subject), root)

    def sampling(self, group: Group, bootstrap: bool = True) -> Sampling:
        """How to resample the documents of a group: by their sources, or one by one where the sources are few."""
        sources = [document.source for document in self._sample(group.first).documents(group.first)]
        units, optimistic = resampling_units(sources)
        if optimistic:
            self.optimistic.add(group.corpus)
            self.notify(
                f"The held-out documents of {group.corpus} are pieces of only {len(set(sources))} source(s), "
                "so their intervals are optimistic."
            )
        seed = derive_seed(self.settings.seed, "documents", text_of(group.first))
        return Sampling(units, self.settings.bootstrap_draws if bootstrap else 0, seed)


def _limit(asked: int | str | None, defaults: list[int | None]) -> int | None:
    """The limit that the user has asked for, where "all" is none; or else the lowest of the defaults."""
    if asked is None:
        return min(filter(None, defaults), default=None)
    return asked if isinstance(asked, int) else None
