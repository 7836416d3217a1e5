"""The published figures (Shuyang Xiang, arXiv 2609.23551), to stand beside ours. Nothing is fitted to them."""

from typing import NamedTuple

from hrope.evaluation.engine import Results
from hrope.evaluation.tables import Cell, Table, tabulate


class Published(NamedTuple):
    model: str
    quantity: str
    values: tuple[str, str, str]  # in the order of CORPORA
    control: str = ""


CORPORA = ("Python", "WikiText-2", "OpenWebText")
OUR_CORPORA = {
    "python_code": "Python",
    "python_stdlib": "Python",
    "wikitext2": "WikiText-2",
    "openwebtext": "OpenWebText",
}

FIGURES = (
    Published("hierarchical", "u_star", ("-0.772", "-0.481", "-0.305")),
    Published("random_axial", "u_star", ("-0.238", "-0.220", "-0.326")),
    Published("hierarchical", "gap", ("[-0.578, -0.498]", "[-0.341, -0.171]", "[-0.059, +0.093]"), "random_axial"),
    Published("hierarchical", "loss_real", ("2.383", "5.411", "5.622")),
    Published("hierarchical", "loss_constant", ("2.720", "5.758", "5.922")),
)


def table(results: Results) -> Table:
    """Our wells beside the published ones. Losses depend on the tokenizer, so they are left out."""
    scales = {group.key: group.first.description.scale for group in results.study.groups}
    figures = {(figure.model, figure.control, figure.quantity): figure.values for figure in FIGURES}
    lines: list[list[Cell] | str] = []
    for row in results.rows.query("run == '' and analysis == 'well' and axis == 'paragraph'").itertuples():
        values = figures.get((row.model_name, row.control_name, row.quantity))
        if values and (theirs := OUR_CORPORA.get(row.corpus_name)):
            ours = f"scale={scales[row.corpus, row.model]}" + ", other files" * (row.corpus_name == "python_stdlib")
            lines.append([row.corpus, row.model, row.title, values[CORPORA.index(theirs)], ours, row])
    note = "The paper's size is that of scale=paper, and its intervals resample documents only."
    header = ["corpus", "model", "quantity", "published", "measured at", "ours"]
    return tabulate("published", "Beside the published figures", header, lines, note)
