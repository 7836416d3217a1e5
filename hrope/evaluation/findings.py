"""What one analysis has found, from which it makes its tables and figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from hrope.evaluation.groups import Group
from hrope.evaluation.plots import Palette
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, TableLine, tabulate
from hrope.evaluation.verdicts import Question


@dataclass(frozen=True)
class Findings:
    """One analysis's part of the results, and the study and groups from which it came."""

    rows: pd.DataFrame  # without the contrasts of `compare=`
    study: Study
    groups: list[Group]
    palette: Palette
    name: str  # of the analysis
    asked: list[tuple[Question, list[TableLine]]]  # each question, with the rows that stand under it

    def pooled(self, *quantities: str) -> pd.DataFrame:
        """The rows that pool seeds, for these quantities or else for all."""
        rows = self.rows[self.rows["run"] == ""]
        return rows[rows["quantity"].isin(quantities)] if quantities else rows

    def plotted(self, *quantities: str) -> pd.DataFrame:
        """The pooled rows that have a value to show."""
        return self.pooled(*quantities).query("status == 'ok'").dropna(subset="value")

    def by_subject(self, *quantities: str) -> list[dict[str, TableLine]]:
        """For each corpus, model and control, its pooled rows by quantity."""
        subjects: dict[tuple[str, ...], dict[str, TableLine]] = {}
        for row in self.pooled(*quantities).itertuples():
            subjects.setdefault((row.corpus, row.model, row.control), {})[row.quantity] = row
        return list(subjects.values())

    def table(self, name: str, title: str, quantities: Sequence[str]) -> Table:
        """A line for each corpus and model, and a column for each quantity."""
        titles = {row.quantity: row.title for row in self.pooled(*quantities).itertuples()}
        columns = [quantity for quantity in quantities if quantity in titles]
        lines: list[list[Cell] | str] = [
            [first.corpus, first.model, *map(found.get, columns)]
            for found in self.by_subject(*columns)
            for first in [next(iter(found.values()))]
        ]
        return tabulate(name, title, ["corpus", "model", *(titles[quantity] for quantity in columns)], lines)
