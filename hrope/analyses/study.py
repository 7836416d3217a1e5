"""The subjects of one evaluation, and the base class of the analyses that question them."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np

from data_modules.base import Settings, derive_seed
from data_modules.cache import cache_root
from hrope.analyses.groups import Group, Pair, form_groups, form_pairs, partition
from hrope.analyses.measurement import Arrays, Measurement, Sample, Task
from hrope.analyses.rows import Row
from hrope.analyses.subject import Subject
from hrope.config import EvaluateSettings
from hrope.stats.intervals import Sampling

_ENOUGH_SOURCES = 10


@dataclass(frozen=True)
class Exhibit:
    """What a figure needs and a table of estimates cannot hold, such as a matrix or a passage."""

    kind: str
    corpus: str
    model: str
    data: dict[str, Any] = field(default_factory=dict)


class Study:
    def __init__(self, subjects: list[Subject], settings: EvaluateSettings) -> None:
        self.settings = settings
        self.groups = form_groups(subjects)
        self.pairs, self.notices = form_pairs(self.groups)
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
        distinct, units = np.unique(sources, return_inverse=True)
        if len(distinct) < min(_ENOUGH_SOURCES, len(sources)):
            units = np.arange(len(sources))
            self._optimistic.add(group.corpus)
            self.notify(
                f"The held-out documents of {group.corpus} are pieces of only {len(distinct)} source(s), "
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


class Analysis(Settings):
    """Its fields are the keys under `analysis.<name>`."""

    name: ClassVar[str]
    needs_corpus: ClassVar[bool] = True

    def beside(self, others: Iterable["Analysis"]) -> Self:
        """This analysis, having taken from the other chosen ones any settings that it shares with them."""
        return self

    def excuse(self, subject: Subject) -> str | None:
        if self.needs_corpus and not subject.has_corpus:
            return "A pretrained model needs text to be measured on. Add corpus=<name>."
        return self.obstacle(subject)

    def obstacle(self, subject: Subject) -> str | None:
        """Why this analysis does not apply to the subject, if it does not."""
        return None

    def measurements(self, subject: Subject) -> list[Measurement]:
        raise NotImplementedError

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        """`groups` and `pairs` are those of the study that this analysis applies to."""
        raise NotImplementedError

    def exhibits(self, study: Study, groups: list[Group]) -> Iterator[Exhibit]:
        return iter(())


class AxisAnalysis(Analysis):
    """An analysis of one coordinate."""

    axis: str = "paragraph"

    def obstacle(self, subject: Subject) -> str | None:
        known = ["paragraph", "sentence", *subject.corpus.info.axes]
        known += [axis for axis in subject.axes if subject.sees(axis) and axis not in (*known, "token")]
        if self.axis not in known:
            return f"Neither the model nor the corpus has segments of '{self.axis}'. Choices: {', '.join(known)}."
        return None
