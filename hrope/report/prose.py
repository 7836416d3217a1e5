"""The report's words: its opening, its verdicts and its terms. The page and the terminal show the same."""

import textwrap

from hrope.core.console import print_table, printable
from hrope.evaluation.engine import Results
from hrope.evaluation.findings import Answer
from hrope.evaluation.groups import partition
from hrope.evaluation.tables import Table
from hrope.report import contrasts
from hrope.report.tables import all_tables

WIDTH = 100  # of the terminal's lines
_JOINTS = {"corpus": "{}: ", "model": "{}", "control": " less {}"}
_TERMS = {
    "Control, gap": "A control is trained like the model, from the same weights and batches, but without the true "
    "labels. A gap is the model's value less the control's.",
    "Brackets, resolved": "Brackets hold a 95% interval over documents and training seeds. A difference is resolved if "
    "its interval leaves out zero. With one seed the noise of training is unknown, so there is no verdict.",
}


def summary(results: Results) -> list[str]:
    """The opening: a paragraph about any comparison, and one for each analysis that has something to say."""
    parts = contrasts.summary(results), *(analysis.summary(findings) for analysis, findings in results.findings)
    return list(filter(None, map(" ".join, parts)))


def questions(results: Results) -> list[list[Answer]]:
    """The answers to each question."""
    own = [answer for analysis, findings in results.findings for answer in analysis.answers(findings)]
    return partition([*contrasts.answers(results), *own], lambda answer: answer.question)


def terms(results: Results) -> dict[str, str]:
    return _TERMS | {term: meaning for analysis, _ in results.findings for term, meaning in analysis.terms.items()}


def wrapped(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(printable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def print_report(results: Results) -> None:
    """The tables, then the verdicts, and last the opening, which thus stays on the screen."""
    for table in (table for table in all_tables(results) if not table.in_appendix):
        _print_narrow(table)
        print("".join(wrapped(note, " ", "     ") + "\n" for note in table.notes), end="\n" * bool(table.notes))
    for answers in questions(results):
        print(wrapped(answers[0].question))
        for answer in answers:
            print(wrapped(f"{answer.about}:", "  ", "  "))
            print(wrapped(answer.verdict, "    ", "    "), wrapped(answer.evidence, "      ", "      "), sep="\n")
        print()
    print("".join(wrapped(paragraph) + "\n\n" for paragraph in summary(results)), end="")


def _print_narrow(table: Table) -> None:
    """To save width, what all lines share goes into the title, and the names of a line's subject into one column."""
    lines = [list(zip(table.header, row, strict=True)) for row in table.rows]
    shared = [cell for cell in lines[0] if cell[0] in ("corpus", "from") and all(cell in line for line in lines)]
    rows, above = [], ""
    for line in ([cell for cell in line if cell not in shared] for line in lines):
        subject = "".join(_JOINTS[name].format(text) for name, text in line if name in _JOINTS and text)
        rows.append([subject * (subject != above), *(text for name, text in line if name not in _JOINTS)])
        above = subject
    header = ["", *(name for name, text in lines[0] if name not in _JOINTS and (name, text) not in shared)]
    title = "; ".join([table.title, *(f"{name} {text}" for name, text in shared if text)])
    print_table(title, header, rows, WIDTH)
