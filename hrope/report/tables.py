"""The report's tables: each analysis's own, those that draw on them all, and their LaTeX form."""

import re

from hrope.evaluation.engine import Results
from hrope.evaluation.findings import Table, basis, estimate, sign
from hrope.evaluation.rows import NOT_MATCHED
from hrope.report import published


def main_tables(results: Results) -> list[Table]:
    own = [table for analysis, findings in results.findings for table in analysis.tables(findings)]
    skipped = results.rows[results.rows["status"] == "not_applicable"][["analysis", "corpus", "model", "note"]]
    reasons = skipped.drop_duplicates().to_numpy().tolist()
    shared = (
        _gap_table(results),
        Table("not_applicable", "Not applicable", ["analysis", "corpus", "model", "why"], reasons),
    )
    return [table for table in (*own, *shared) if table.rows]


def _gap_table(results: Results) -> Table:
    lines = []
    for analysis, findings in results.findings:
        for row in findings.pooled(*analysis.gaps).itertuples() if analysis.gaps else ():
            verdict = "" if row.status != "ok" else "resolved" if sign(row) else "unresolved"
            remarks = ", ".join(filter(None, (verdict, "NOT MATCHED" * (NOT_MATCHED in row.flags))))
            lines.append(
                [row.corpus, row.model, row.control, analysis.gaps[row.quantity], estimate(row), remarks, basis(row)]
            )
    return Table("gaps", "Each model less its control", ["corpus", "model", "control", "of", "gap", "", "from"], lines)


def published_table(results: Results) -> Table:
    """Our results beside the published ones, for the corpora and models that the paper had."""
    scales, lines = {(row.corpus, row.model): row.scale for row in results.models.itertuples()}, []
    rows = results.rows[(results.rows["run"] == "") & (results.rows["axis"] == "paragraph")]
    for figure in published.FIGURES:
        for row in rows[(rows["analysis"] == figure.analysis) & (rows["quantity"] == figure.quantity)].itertuples():
            theirs = published.OUR_CORPORA.get(row.corpus_name)
            if theirs and (row.model_name, row.control_name) == (figure.model, figure.control):
                scale, ours = scales[row.corpus, row.model], estimate(row, signed=figure.analysis != "substitution")
                differences = [f"at another scale (ours: {scale})"] * (scale != "paper")
                differences += ["on other Python files"] * (row.corpus_name == "python_stdlib")
                value = figure.values[published.CORPORA.index(theirs)]
                lines.append(
                    [row.corpus, row.model, figure.what, ours, value, ", ".join(differences) or "at scale=paper"]
                )
    header = ["corpus", "model", "figure", "ours", "published", "the published figure is"]
    lines.sort(key=lambda line: line[0])
    return Table("published", "Beside the published figures", header, lines, published.CAVEAT)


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
