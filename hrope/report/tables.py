"""The report's tables: each analysis's own, those that draw on them all, and their LaTeX form."""

import re
from dataclasses import replace

from hrope.evaluation.engine import Results
from hrope.evaluation.findings import standing
from hrope.evaluation.tables import Cell, Table, basis, tabulate
from hrope.report import contrasts, published, steps


def all_tables(results: Results) -> list[Table]:
    own = [table for analysis, findings in results.findings for table in analysis.tables(findings)]
    skipped = results.rows[results.rows["status"] == "not_applicable"][["analysis", "corpus", "model", "note"]]
    reasons = skipped.drop_duplicates().to_numpy().tolist()
    shared = (
        _gap_table(results),
        *steps.tables(results),
        Table("not_applicable", "Not applicable", ["analysis", "corpus", "model", "why"], reasons),
        replace(_published_table(results), in_appendix=True),
    )
    return [table for table in (contrasts.table(results), *own, *shared) if table.rows]


def _gap_table(results: Results) -> Table:
    lines: list[list[Cell]] = [
        [row.corpus, row.model, row.control, analysis.gaps[row.quantity], (row, True), standing(row), basis(row)]
        for analysis, findings in results.findings
        for row in (findings.pooled(*analysis.gaps).itertuples() if analysis.gaps else ())
    ]
    header = ["corpus", "model", "control", "of", "gap", "", "from"]
    return tabulate("gaps", "Each model less its control", header, sorted(lines, key=lambda line: str(line[:3])))


def _published_table(results: Results) -> Table:
    """Our results beside the published ones, for the corpora and models that the paper had."""
    scales, lines = {(row.corpus, row.model): row.scale for row in results.models.itertuples()}, list[list[Cell]]()
    rows = results.rows[(results.rows["run"] == "") & (results.rows["axis"] == "paragraph")]
    for figure in published.FIGURES:
        for row in rows[(rows["analysis"] == figure.analysis) & (rows["quantity"] == figure.quantity)].itertuples():
            theirs = published.OUR_CORPORA.get(row.corpus_name)
            if theirs and (row.model_name, row.control_name) == (figure.model, figure.control):
                scale, ours = scales[row.corpus, row.model], (row, figure.analysis != "substitution")
                differences = [f"at another scale (ours: {scale})"] * (scale != "paper")
                differences += ["on other Python files"] * (row.corpus_name == "python_stdlib")
                value = figure.values[published.CORPORA.index(theirs)]
                lines.append(
                    [row.corpus, row.model, figure.what, ours, value, ", ".join(differences) or "at scale=paper"]
                )
    header = ["corpus", "model", "figure", "ours", "published", "the published figure is"]
    lines.sort(key=lambda line: str(line[0]))
    return tabulate("published", "Beside the published figures", header, lines, published.CAVEAT)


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
    """A `tabular` for the booktabs package, with the table's notes in its last rows."""

    def escape(text: str) -> str:
        return _NEGATIVE.sub("$-$", "".join(_LATEX.get(character, character) for character in " ".join(text.split())))

    def line(cells: list[str]) -> str:
        return " & ".join(map(escape, cells)) + r" \\"

    width = len(table.header)
    body = [r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    notes = [rf"\multicolumn{{{width}}}{{p{{30em}}}}{{\footnotesize {escape(note)}}} \\" for note in table.notes]
    return "\n".join([rf"\begin{{tabular}}{{{'l' * width}}}", *body, *notes, r"\end{tabular}", ""])
