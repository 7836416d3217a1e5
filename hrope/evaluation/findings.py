"""What one analysis has found, and the pieces from which it makes its tables and its answers."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from hrope.evaluation.groups import Group
from hrope.evaluation.plots import Palette
from hrope.evaluation.rows import NOT_MATCHED, Flag
from hrope.evaluation.study import Study

TableLine = Any  # one line of the results, as pandas' `itertuples` gives it: see `ResultRow.record`


@dataclass(frozen=True)
class Table:
    """A table of text cells, for the terminal, the HTML page and LaTeX alike."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Answer:
    """A verdict in plain words. It must follow from an interval in the results, which `evidence` quotes."""

    question: str
    about: str
    verdict: str
    evidence: str


@dataclass(frozen=True)
class Findings:
    """One analysis's part of the results, and the study and groups from which it came."""

    rows: pd.DataFrame
    study: Study
    groups: list[Group]
    palette: Palette

    def pooled(self, *quantities: str) -> pd.DataFrame:
        """The rows that pool seeds, for these quantities or else for all."""
        rows = self.rows[self.rows["run"] == ""]
        return rows[rows["quantity"].isin(quantities)] if quantities else rows

    def by_subject(self, *quantities: str) -> list[dict[str, TableLine]]:
        """For each corpus, model and control, its pooled rows by quantity."""
        subjects: dict[tuple[str, ...], dict[str, TableLine]] = {}
        for row in self.pooled(*quantities).itertuples():
            subjects.setdefault((row.corpus, row.model, row.control), {})[row.quantity] = row
        return list(subjects.values())

    def table(self, name: str, title: str, columns: Mapping[str, str], signed: Container[str] = ()) -> Table:
        """A line for each corpus and model, and a column for each quantity. The `signed` ones show a plus."""
        lines = []
        for found in self.by_subject(*columns):
            last = list(found.values())[-1]
            lines.append(
                [last.corpus, last.model, *(estimate(found.get(q), q in signed) for q in columns), basis(last)]
            )
        return Table(name, title, ["corpus", "model", *columns.values(), "from"], lines)

    def listing(self, layers: Mapping[str, int] | None = None) -> Table:
        """A line for each quantity that is a single number, and for each at the layer that `layers` gives a model."""
        rows = self.pooled()
        featured = rows["layer"] == rows["model"].map(layers or {}).astype("Int64")
        rows = rows[(rows["x"].isna() | featured.fillna(False)) & (rows["status"] != "not_applicable")]
        lines = [
            [r.corpus, r.model, r.control, r.axis, layer, r.quantity, estimate(r, r.control != ""), r.note]
            for r, layer in zip(rows.itertuples(), rows["layer"].astype("string").fillna(""), strict=True)
        ]
        header = ["corpus", "model", "less", "axis", "layer", "quantity", "value", "note"]
        filled, name = [i for i in range(len(header)) if any(line[i] for line in lines)], "".join(rows["analysis"][:1])
        return Table(name, name, [header[i] for i in filled], [[line[i] for i in filled] for line in lines])


def answer(question: str, row: TableLine, verdict: str, evidence: str, advice: str = "") -> Answer:
    """An answer about a row's model and control, which says what the interval rests on and what is amiss."""
    about = " against ".join(filter(None, (row.model, row.control))) + f" on {row.corpus}"
    unmatched = flag_of(row, NOT_MATCHED)
    details = [
        evidence + (f" ({basis(row)})" if basis(row) else ""),
        f"These two are {unmatched}" if unmatched else "",
        advice,
    ]
    return Answer(question, about, verdict, ". ".join(filter(None, details)) + ".")


def flag_of(row: TableLine, *kinds: Flag) -> Flag | None:
    """The row's flag of one of these kinds, with its values, if it has one."""
    return next((flag for flag in row.flags if flag in kinds), None)


def sign(row: TableLine) -> int:
    """+1 or -1 if the interval lies wholly on that side of zero, else 0."""
    return int(row.ci_low > 0) - int(row.ci_high < 0)


def verdict_by_sign(row: TableLine, below_zero: str, above_zero: str) -> str:
    return (
        {-1: below_zero, 0: "Unresolved.", 1: above_zero}[sign(row)]
        if row.status == "ok"
        else "Too little data to say."
    )


def number(value: float, signed: bool = True) -> str:
    """Three decimals, or more where a value would otherwise print as zero."""
    if math.isinf(value):
        return "unbounded"
    if value == int(value):
        return f"{value:.0f}"
    digits = 1 if abs(value) >= 100 else 3 if abs(value) >= 0.001 else min(8, 1 - math.floor(math.log10(abs(value))))
    return f"{value:{'+' if signed else ''}.{digits}f}"


def estimate(row: TableLine | None, signed: bool = True) -> str:
    """`value [low, high]`, or the status where there is no value."""
    if row is None or math.isnan(row.value):
        return "" if row is None else str(row.status)
    if math.isnan(row.ci_low) or row.ci_low == row.ci_high:
        return number(row.value, signed)
    return f"{number(row.value, signed)} [{number(row.ci_low, signed)}, {number(row.ci_high, signed)}]"


def basis(row: TableLine) -> str:
    """The documents and seeds that an interval rests on, and what it leaves out."""
    if pd.isna(row.n_documents):
        return ""
    seeds = "" if pd.isna(row.n_seeds) else f", {row.n_seeds} seed{'s' * int(row.n_seeds != 1)}"
    return f"{row.n_documents} documents{seeds}" + (f": {row.interval_caveat}" if row.interval_caveat else "")
