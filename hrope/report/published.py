"""The published figures (Shuyang Xiang, arXiv 2609.23551), to stand beside ours. Nothing is fitted to them."""

from typing import NamedTuple


class Published(NamedTuple):
    what: str
    analysis: str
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
    Published("U*, hierarchical", "well", "hierarchical", "u_star", ("-0.772", "-0.481", "-0.305")),
    Published("U*, random", "well", "random_axial", "u_star", ("-0.238", "-0.220", "-0.326")),
    Published(
        "gap",
        "well",
        "hierarchical",
        "gap",
        ("[-0.578, -0.498]", "[-0.341, -0.171]", "[-0.059, +0.093]"),
        "random_axial",
    ),
    Published("merge, anchored", "interventions", "hierarchical", "merge_anchored", ("-3.769", "-1.300", "-1.302")),
    Published("split, anchored", "interventions", "hierarchical", "split_anchored", ("+3.373", "+0.841", "+0.914")),
    Published("loss, real labels", "substitution", "hierarchical", "loss_real", ("2.383", "5.411", "5.622")),
    Published("loss, constant labels", "substitution", "hierarchical", "loss_constant", ("2.720", "5.758", "5.922")),
)

CAVEAT = (
    "The published intervals resample documents only. The published merge and split are probably ratios to an anchor "
    "that we do not know, and ours are differences, so not even their signs compare. Losses depend on the tokenizer."
)
