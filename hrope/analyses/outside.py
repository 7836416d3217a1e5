"""A user's own analysis: a function of a model and a window that returns named numbers."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from data_modules.base import HropeError
from data_modules.heldout import HeldOutDocument
from data_modules.plugins import Plugin
from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement, PerDocument, windows_of
from hrope.analyses.rows import Row, gap_rows, mean_rows
from hrope.analyses.study import Analysis, Study
from hrope.analyses.subject import Subject
from hrope.stats.means import Term


class WindowValues(PerDocument):
    plugin: str  # as JSON, since a measurement must be hashable
    source: str  # a hash of its code, so that an edit measures again

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        plugin = Plugin.model_validate_json(self.plugin)
        function = plugin.load()
        totals: dict[str, tuple[float, int]] = {}
        for window in windows_of(subject, document.load(), document.name):
            values = function(subject, window)
            if not isinstance(values, Mapping):
                raise HropeError(f"{plugin.target} must return a dict of numbers, not {type(values).__name__}.")
            for name, value in values.items():
                total, count = totals.get(name, (0.0, 0))
                totals[name] = total + float(value), count + 1
        return {"totals": np.array(json.dumps(totals))}  # documents may differ in the names they have


class Outside(Analysis):
    """Each number is averaged over the windows that have it, with the usual intervals and gaps."""

    name = "outside"

    plugin: Plugin

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [WindowValues(plugin=self.plugin.model_dump_json(), source=self.plugin.source_digest())]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        totals = {
            subject.fingerprint: list(map(json.loads, study.data(subject, *self.measurements(subject))["totals"]))
            for group in groups
            for subject in group.subjects
        }

        def terms(name: str, subject: Subject) -> list[Term]:
            return [Term(*np.array([document.get(name, (0, 0)) for document in totals[subject.fingerprint]]).T)]

        for name in dict.fromkeys(name for documents in totals.values() for d in documents for name in d):
            yield from mean_rows(study, groups, name, partial(terms, name))
            yield from gap_rows(study, pairs, f"{name}_gap", partial(terms, name))
