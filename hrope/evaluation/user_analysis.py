"""A user's own analysis: a function of a model and a window that returns named numbers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from data_modules.heldout import HeldOutDocument
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.evaluation.analysis import Analysis
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.rows import ResultRow, gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term


class WindowValues(PerDocument):
    plugin: str  # as JSON, since a measurement must be hashable
    source: str  # a hash of its code, so that an edit measures again

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        plugin = Plugin.model_validate_json(self.plugin)
        function = plugin.load()
        totals: dict[str, tuple[float, int]] = {}
        for window in subject.windows_of(document.load(), document.name):
            values = function(subject, window)
            if not isinstance(values, Mapping):
                raise HropeError(f"{plugin.target} must return a dict of numbers, not {type(values).__name__}.")
            for name, value in values.items():
                total, count = totals.get(name, (0.0, 0))
                totals[name] = total + float(value), count + 1
        return {"totals": np.array(json.dumps(totals))}  # documents may differ in the names they have


class UserAnalysis(Analysis):
    """Averages each number that the function returns over the windows that have it, and judges it and its gaps."""

    reads = ("text", "a task")

    plugin: Plugin  # the function, and its keyword arguments

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [WindowValues(plugin=self.plugin.model_dump_json(), source=self.plugin.source_digest())]

    def asks(self, rows: pd.DataFrame) -> Sequence[Question]:
        return [
            Question(f"Does {self.title_of(name)} differ from {other}?", re.escape(name + ending), "either side")
            for name in dict.fromkeys(rows.query("control == '' and quantity != ''")["quantity"])
            for ending, other in (("", "zero"), ("_gap", "the control's"))
        ]

    def main_quantities(self, rows: pd.DataFrame) -> Sequence[str]:
        return list(dict.fromkeys(rows.query("baseline == '' and quantity != ''")["quantity"]))

    def compares(self, quantity: str) -> bool:
        return True

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        totals = {
            subject.fingerprint: list(map(json.loads, study.data(subject, *self.measurements(subject))["totals"]))
            for group in study.groups
            for subject in group.subjects
        }

        def terms(name: str, subject: Subject) -> list[Term]:
            return [Term(*np.array([document.get(name, (0, 0)) for document in totals[subject.fingerprint]]).T)]

        for name in dict.fromkeys(name for documents in totals.values() for d in documents for name in d):
            yield from mean_rows(study, study.groups, name, partial(terms, name))
            yield from gap_rows(study, study.pairs, f"{name}_gap", partial(terms, name))
