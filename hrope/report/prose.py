"""The report's words: its opening, its verdicts and its terms. The page and the terminal show the same."""

import textwrap

from hrope.core.console import print_table, printable
from hrope.evaluation.engine import Results
from hrope.evaluation.findings import Answer
from hrope.evaluation.groups import partition
from hrope.report import contrasts
from hrope.report.tables import all_tables

WIDTH = 100  # of the terminal's lines
_TERMS = {
    "Control, gap": "A control is trained like the model, from the same weights and batches, but without the true "
    "labels. A gap is the model's value less the control's.",
    "Brackets, resolved": "Brackets hold a 95% interval over documents and training seeds. A difference is resolved if "
    "its interval leaves out zero. With one seed the noise of training is unknown, so there is no verdict.",
}


def summary(results: Results) -> list[str]:
    own = [sentence for analysis, findings in results.findings for sentence in analysis.summary(findings)]
    return [*contrasts.summary(results), *own]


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
        print_table(table.title, table.header, table.rows, WIDTH)
        print("".join(wrapped(note, " ", "     ") + "\n" for note in table.notes), end="\n" * bool(table.notes))
    for answers in questions(results):
        print(wrapped(answers[0].question))
        for answer in answers:
            print(wrapped(f"{answer.about}:", "  ", "  "))
            print(wrapped(answer.verdict, "    ", "    "), wrapped(answer.evidence, "      ", "      "), sep="\n")
        print()
    print("".join(wrapped(sentence) + "\n" for sentence in summary(results)))
