"""The tables of findings: each question, with the results that answer it and their verdicts."""

import math
from collections.abc import Iterator

from hrope.evaluation.engine import Results
from hrope.evaluation.findings import Findings
from hrope.evaluation.tables import Cell, Table, TableLine, number, p_value, tabulate

Block = tuple[str, list[TableLine]]  # a question, and the results that stand under it


def blocks(findings: Findings, title: str, main: bool | None = None) -> Iterator[Block]:
    """An analysis's main questions, or with `main=None` all. Where none has an answer, `title` heads its numbers."""
    answered = [(q, rows) for q, rows in findings.asked if any(row.question == q.text for row in rows)]
    yield from ((question.text, rows) for question, rows in answered if main in (None, question.main))
    if not answered and (rows := [row for _, shown in findings.asked for row in shown]):
        yield title, rows


def all_blocks(results: Results, main: bool | None) -> list[Block]:
    """Those of a comparison come first, since it is what was asked for."""
    found = [block for analysis, own in results.findings for block in blocks(own, analysis.title or own.name, main)]
    return sorted(found, key=lambda block: not block[1][0].comparison)


def subject(results: Results, row: TableLine) -> str:
    """Whom a result is about, without what the whole report shares."""
    study, c = results.study, row.comparison
    controls = len({pair.control.first.description.model for pair in study.pairs})
    if c:
        corpus, model = c.corpus, f"{c.model} less {c.control}" if row.is_gap and controls > 1 else c.model
        model = (
            f"{model}, " * (model != c.baseline_value and (c.is_one_model or row.is_gap))
            + f"{c.value} against {c.baseline_value}"
        )
    elif not row.model:
        return " less ".join(filter(None, (row.corpus, row.control)))
    else:
        corpus, model = row.corpus, " less ".join(filter(None, (row.model, row.control * (controls > 1))))
        model *= not row.control or len({(p.model.label, p.control.label) for p in study.pairs}) > 1
    return ", ".join(filter(None, (corpus * (len({group.corpus for group in study.groups}) > 1), model)))


def findings_table(results: Results, shown: list[Block], name: str = "findings", brief: bool = True) -> Table:
    lines: list[list[Cell] | str] = []
    for question, rows in shown:
        units = {row.unit for row in rows}
        axis = f"{rows[0].axis} axis" * (rows[0].axis not in ("", "paragraph"))
        aside = ", ".join(filter(None, (min(units) * (len(units) == 1), axis)))
        lines.append(question + f" ({aside})" * bool(aside))
        for row in rows:
            label = ": ".join(filter(None, (subject(results, row), row.at if row.comparison else row.title)))
            label += "" if math.isnan(row.baseline_value) else f" ({number(row.baseline_value, signed=False)})"
            label += f" ({row.unit})" * (len(units) > 1 and bool(row.unit))
            answers = row.question == question
            lines.append([label, row, p_value(row.p_holm) * answers, row.verdict * answers])
    note = "Each p is two-sided, and corrected by Holm's method for the number of tests in its family."
    notes = [note] * any(line[2] for line in lines if not isinstance(line, str))
    notes += ["A baseline's own value follows its name."] * any(row.comparison for _, rows in shown for row in rows)
    header = ["", "estimate [95% interval]", "p", "verdict"]
    return tabulate(name, "Findings", header, lines, *notes, brief=brief, units=False)
