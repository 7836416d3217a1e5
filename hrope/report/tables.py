"""The main tables, as text cells for the terminal, the HTML page and LaTeX alike."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from hrope.analyses.evaluate import Results
from hrope.report import published
from hrope.report.select import Record, basis, by_subject, estimate, number, pooled, sign


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


# name, title, analysis, {quantity: column}
_PLAIN = (
    (
        "loss",
        "Held-out loss",
        "loss",
        {"loss": "nats a token", "perplexity": "perplexity", "bits_per_byte": "bits a byte"},
    ),
    ("well", "The well", "well", {"u_star": "U*", "location": "location", "u_min": "lowest U"}),
    (
        "interventions",
        "Fake merge and split",
        "interventions",
        {"merge": "merge", "split": "split", "merge_anchored": "merge, anchored", "split_anchored": "split, anchored"},
    ),
    (
        "shuffle",
        "Change under a paragraph shuffle",
        "shuffle",
        {"u_star_change": "of U*", "u_min_change": "of the lowest U"},
    ),
    (
        "substitution",
        "Loss under other labels",
        "substitution",
        {f"loss_{rule}": rule for rule in ("real", "periodic", "random", "constant")},
    ),
)
_GAPS = {
    "gap": "U*",
    "gap_u_min": "lowest U",
    "merge_gap": "merge",
    "split_gap": "split",
    "u_star_change_gap": "shuffle, U*",
    "u_min_change_gap": "shuffle, lowest U",
    "loss_gap": "loss",
}


def main_tables(results: Results) -> list[Table]:
    tables = [*_plain_tables(results), _curve_table(results), _gap_table(results), *_other_tables(results)]
    return [table for table in tables if table.rows]


def _cell(row: Record | None) -> str:
    """Effects show their sign; sizes and losses do not."""
    if row is None:
        return ""
    is_effect = row.analysis in ("well", "interventions", "shuffle") and row.quantity != "location"
    return estimate(row, signed=is_effect or row.control != "")


def _plain_tables(results: Results) -> Iterator[Table]:
    for name, title, analysis, columns in _PLAIN:
        rows = []
        for found in by_subject(pooled(results.table, analysis, *columns)):
            last = list(found.values())[-1]
            rows.append([last.corpus, last.model, *(_cell(found.get(quantity)) for quantity in columns), basis(last)])
        yield Table(name, title, ["corpus", "model", *columns.values(), "from"], rows)


def _curve_table(results: Results) -> Table:
    curves = pooled(results.table, "well", "u")
    shown = range(1, 1 + int(min(6, max(curves["x"], default=0))))
    rows = []
    for (corpus, model), curve in curves.groupby(["corpus", "model"], sort=False):
        values = dict(zip(curve["x"], curve["value"], strict=True))
        rows.append([str(corpus), str(model), *(number(values[k]) if k in values else "" for k in shown)])
    return Table("curve", "The well's curve", ["corpus", "model", *(f"U({k})" for k in shown)], rows)


def _gap_table(results: Results) -> Table:
    table, rows = results.table, []
    for row in table[table["quantity"].isin(list(_GAPS)) & (table["run"] == "")].itertuples():
        verdict = "" if row.status != "ok" else "resolved" if sign(row) else "unresolved"
        flags = [verdict, "NOT MATCHED" * ("not matched" in row.note)]
        rows.append(
            [
                row.corpus,
                row.model,
                row.control,
                _GAPS[row.quantity],
                estimate(row),
                ", ".join(filter(None, flags)),
                basis(row),
            ]
        )
    return Table("gaps", "Each model less its control", ["corpus", "model", "control", "of", "gap", "", "from"], rows)


def _other_tables(results: Results) -> Iterator[Table]:
    """For the analyses that have no table of their own: the single numbers, and those of the featured layer."""
    layers = {e.model: e.data["layer"] for e in results.exhibits if e.kind == "geometry"}
    for analysis in results.table["analysis"].unique():
        if analysis not in {name for _, _, name, _ in _PLAIN}:
            rows = pooled(results.table, analysis)
            featured = rows["layer"] == rows["model"].map(layers).astype("Int64")
            rows = rows[(rows["x"].isna() | featured.fillna(False)) & (rows["status"] != "not_applicable")]
            cells = [
                [
                    r.corpus,
                    r.model,
                    r.control,
                    r.axis,
                    "" if pd.isna(r.layer) else str(r.layer),
                    r.quantity,
                    _cell(r),
                    r.note,
                ]
                for r in rows.itertuples()
            ]
            header = ["corpus", "model", "less", "axis", "layer", "quantity", "value", "note"]
            filled = [i for i in range(len(header)) if any(row[i] for row in cells)]
            yield Table(analysis, analysis, [header[i] for i in filled], [[row[i] for i in filled] for row in cells])
    skipped = results.table[results.table["status"] == "not_applicable"]
    cells = [
        [row.analysis, row.corpus, row.model, row.note]
        for row in skipped.drop_duplicates(["analysis", "corpus", "model", "note"]).itertuples()
    ]
    yield Table("not_applicable", "Not applicable", ["analysis", "corpus", "model", "why"], cells)


def published_table(results: Results) -> Table:
    scales = {(row.corpus, row.model): row.scale for row in results.models.itertuples()}
    rows = []
    for figure in published.FIGURES:
        for row in pooled(results.table, figure.analysis, figure.quantity).itertuples():
            corpus, model, control = (label.partition(" [")[0] for label in (row.corpus, row.model, row.control))
            if corpus in published.OUR_CORPORA and (model, control, row.axis) == (
                figure.model,
                figure.control,
                "paragraph",
            ):
                theirs = published.OUR_CORPORA[corpus]
                scale = scales[row.corpus, row.model]
                differences = [f"at another scale (ours: {scale})"] * (scale != "paper")
                differences += ["on other Python files"] * (corpus == "python_stdlib")
                value = figure.values[published.CORPORA.index(theirs)]
                rows.append(
                    [row.corpus, row.model, figure.what, _cell(row), value, ", ".join(differences) or "at scale=paper"]
                )
    header = ["corpus", "model", "figure", "ours", "published", "the published figure is"]
    return Table(
        "published", "Beside the published figures", header, sorted(rows, key=lambda row: row[0]), published.CAVEAT
    )


_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, LaTeX would read [ and * as its options
    "]": "{]}",
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}
_NEGATIVE = re.compile(r"(?:^|(?<=[ }]))-(?=\d+\.\d)")


def latex(table: Table) -> str:
    """A `tabular` for the booktabs package."""

    def line(cells: list[str]) -> str:
        escaped = ("".join(_LATEX.get(character, character) for character in " ".join(cell.split())) for cell in cells)
        return " & ".join(_NEGATIVE.sub("$-$", cell) for cell in escaped) + r" \\"

    columns = "l" * len(table.header)
    body = [r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])
