"""What one analysis has found, and the pieces from which it makes its tables and its verdicts."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

import pandas as pd

from hrope.evaluation.groups import Group
from hrope.evaluation.plots import Palette
from hrope.evaluation.rows import NOT_MATCHED, Flag
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, TableLine, basis, estimate, tabulate

_IN_SUMMARY = 3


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
    name: str = ""  # of the analysis
    contrasts: pd.DataFrame = field(default_factory=pd.DataFrame)  # its rows under `compare=`, which `rows` leaves out

    def pooled(self, *quantities: str) -> pd.DataFrame:
        """The rows that pool seeds, for these quantities or else for all."""
        rows = self.rows[self.rows["run"] == ""]
        return rows[rows["quantity"].isin(quantities)] if quantities else rows

    def plotted(self, *quantities: str) -> pd.DataFrame:
        """The pooled rows that have a value to show."""
        return self.pooled(*quantities).query("status != 'not_applicable'").dropna(subset="value")

    def first_few(self, quantity: str) -> list[TableLine]:
        """For the report's opening: a few models, from as many corpora as possible, each with its first control."""
        rows = self.plotted(quantity).drop_duplicates(["corpus", "model"])
        return list(rows.iloc[rows.groupby("corpus").cumcount().argsort(kind="stable")].head(_IN_SUMMARY).itertuples())

    def by_subject(self, *quantities: str) -> list[dict[str, TableLine]]:
        """For each corpus, model and control, its pooled rows by quantity."""
        subjects: dict[tuple[str, ...], dict[str, TableLine]] = {}
        for row in self.pooled(*quantities).itertuples():
            subjects.setdefault((row.corpus, row.model, row.control), {})[row.quantity] = row
        return list(subjects.values())

    def table(self, name: str, title: str, columns: Mapping[str, str], signed: Container[str] = ()) -> Table:
        """A line for each corpus and model, and a column for each quantity. The `signed` ones show a plus."""
        lines: list[list[Cell]] = []
        for found in self.by_subject(*columns):
            last = list(found.values())[-1]
            lines.append([last.corpus, last.model, *((found.get(q), q in signed) for q in columns), basis(last)])
        return tabulate(name, title, ["corpus", "model", *columns.values(), "from"], lines)

    def listing(self, layers: Mapping[str, int] | None = None) -> Table:
        """A line for each quantity that is a single number, and for each at the layer that `layers` gives a model."""
        rows = self.pooled()
        featured = rows["layer"] == rows["model"].map(layers or {}).astype("Int64")
        rows = rows[(rows["x"].isna() | featured.fillna(False)) & (rows["status"] != "not_applicable")]
        lines: list[list[Cell]] = [
            [r.corpus, r.model, r.control, r.axis, layer, r.quantity, (r, r.control != "")]
            for r, layer in zip(rows.itertuples(), rows["layer"].astype("string").fillna(""), strict=True)
        ]
        header = ["corpus", "model", "less", "axis", "layer", "quantity", "value"]
        filled = [i for i in range(len(header)) if any(line[i] for line in lines)]
        return tabulate(self.name, self.name, [header[i] for i in filled], [[x[i] for i in filled] for x in lines])


def answer(question: str, row: TableLine, verdict: str, evidence: str, advice: str = "", about: str = "") -> Answer:
    """An answer about a row's model and control, with its caveats. The `verdict` stands only if the row bears one."""
    about = about or " against ".join(filter(None, (row.model, row.control))) + f" on {row.corpus}"
    if row.status == "not_applicable":
        return Answer(question, about, "Not applicable.", f"{row.note[:1].upper()}{row.note[1:].rstrip('.')}.")
    rests_on = ": ".join(filter(None, (basis(row), row.interval_caveat)))
    caveats = "; ".join(str(flag) for flag in row.flags if flag.is_caveat)
    details = evidence + f" ({rests_on})" * bool(rests_on), caveats[:1].upper() + caveats[1:], advice
    withheld = _why_no_verdict(row)
    verdict = f"{withheld.capitalize()}." if withheld else verdict
    return Answer(question, about, verdict, ". ".join(filter(None, details)) + ".")


def _why_no_verdict(row: TableLine) -> str | None:
    if NOT_MATCHED in row.flags:
        return "not comparable"
    return "no verdict from one seed" if not pd.isna(row.n_seeds) and row.n_seeds == 1 else None


def standing(row: TableLine) -> str:
    """In a few words, whether a difference is a finding."""
    return "" if row.status != "ok" else _why_no_verdict(row) or ("resolved" if sign(row) else "unresolved")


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


def gap_answers(findings: Findings, quantity: str, question: str, below_zero: str, above_zero: str) -> Iterator[Answer]:
    """An answer for each pair, by the sign of its gap."""
    for row in findings.pooled(quantity).itertuples():
        yield answer(question, row, verdict_by_sign(row, below_zero, above_zero), f"The gap is {estimate(row)}")
