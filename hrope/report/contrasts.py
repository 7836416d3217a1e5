"""What the report shows of `compare=`: one table, one figure and the verdicts."""

import math
from collections.abc import Iterator

import pandas as pd

from hrope.evaluation.engine import Results
from hrope.evaluation.findings import Answer, answer, standing, verdict_by_sign
from hrope.evaluation.groups import partition
from hrope.evaluation.plots import ReportFigure, forest
from hrope.evaluation.tables import Cell, Table, TableLine, estimate, number, tabulate


def _headlines(results: Results) -> list[tuple[str, TableLine]]:
    """The contrasts of each analysis's main quantities, with their titles."""
    return [
        (title, row)
        for analysis, findings in results.findings
        for quantity, title in analysis.headlines(findings).items()
        for row in findings.contrasts[findings.contrasts["quantity"] == f"{quantity}_contrast"].itertuples()
    ]


def _model(row: TableLine) -> str:
    return f"{row.comparison.model} less {row.control_name}" if row.is_gap else row.comparison.model


def _setting(results: Results) -> str:
    return ", ".join(results.settings.compared)


def _named(results: Results, value: str) -> str:
    """A value with its setting's name. A value of several settings has their names already."""
    return value if "=" in value else f"{_setting(results)}={value}"


def table(results: Results) -> Table:
    """A line for each quantity and model: its value at the baseline, then each variant's change from that."""
    found = _headlines(results)
    values = list(dict.fromkeys(row.comparison.value for _, row in found))
    lines: list[list[Cell]] = []
    for line in partition(found, lambda entry: (entry[1].comparison.corpus, entry[0], _model(entry[1]))):
        (title, first), rows = line[0], {row.comparison.value: row for _, row in line}
        base = "" if math.isnan(first.baseline_value) else number(first.baseline_value, signed=first.is_gap)
        lines.append([first.comparison.corpus, title, _model(first), base, *((rows.get(v), True) for v in values)])
    baseline = found[0][1].comparison.baseline_value if found else ""
    header = ["corpus", "of", "model", baseline, *(f"{value} less {baseline}" for value in values)]
    return tabulate("contrasts", f"The effect of {_setting(results)}", header, sorted(lines, key=lambda x: str(x[0])))


def numbers(results: Results) -> pd.DataFrame:
    """The table's contents with a number in each cell, for a CSV file."""
    return pd.DataFrame(
        {"corpus": row.comparison.corpus, "quantity": row.quantity, "model": _model(row)}
        | {key: getattr(row, key) for key in ("variant", "baseline", "baseline_value", "value", "ci_low", "ci_high")}
        | {"n_seeds": row.n_seeds, "verdict": standing(row), "note": row.note}
        for _, row in _headlines(results)
    )


def figures(results: Results) -> Iterator[ReportFigure]:
    found = [(title, row) for title, row in _headlines(results) if not math.isnan(row.value)]
    several = len({row.comparison.corpus for _, row in found}) > 1
    panels: dict[str, list[tuple[str, TableLine]]] = {}
    for title, row in found:
        label = f"{row.comparison.corpus}, " * several + f"{_model(row)}: {row.comparison.value}"
        panels.setdefault(title[0].upper() + title[1:], []).append((label, row))
    if found:
        baseline = found[0][1].comparison.baseline_value
        caption = f"How each variant differs from {_named(results, baseline)}, with 95% intervals."
        yield ReportFigure("contrasts", caption, forest(panels, results.palette, f"change from {baseline}"))


def answers(results: Results) -> Iterator[Answer]:
    for title, row in _headlines(results):
        question, c = f"Does {_setting(results)} change the {title}?", row.comparison
        verdict = verdict_by_sign(row, "Yes, the number falls.", "Yes, the number rises.")
        about = f"{_model(row)} on {c.corpus}: {c.value} against {c.baseline_value}"
        start = "It" if math.isnan(row.baseline_value) else f"From {number(row.baseline_value, row.is_gap)} it"
        yield answer(question, row, verdict, f"{start} changes by {estimate(row)}", about=about)


def summary(results: Results) -> Iterator[str]:
    """A sentence for each variant of the first model, about the first of the main quantities."""
    found = [(title, row) for title, row in _headlines(results) if not math.isnan(row.value)]
    for title, row in found:
        if (title, _model(row)) == (found[0][0], _model(found[0][1])):
            c = row.comparison
            yield (
                f"On {c.corpus}, going from {_named(results, c.baseline_value)} to {c.value} changes the {title} "
                f"of {_model(row)} by {number(row.value)} ({standing(row)})."
            )
