"""The tables and the figure of docs/results.md."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from rows import PERIODIC, PICTURED, RANDOM, REAL, Results, markdown

from hrope.analyses.corpus_stats import scatter
from hrope.evaluation.plots import Palette, draw_curves, panels
from hrope.report.sections import PUBLISHED

PUBLISHED_LOSSES = {  # 2.720, 5.758 and 5.922 under a constant label, less 2.383, 5.411 and 5.622 under the true ones
    ("hierarchical", "", "constant_minus_real"): ("+0.337", "+0.347", "+0.300"),
}
CORPORA = ("python_stdlib", "wikitext2", "openwebtext")  # in the order of the published figures
_PLANTED = (0, 0, 24), (0.4, 0.7, 24), (0.4, 0, 12), (0.4, 0, 24), (0.4, 0, 48), (0.8, 0, 24)


def _by_repeat_well(atlas: Results) -> list[str]:
    return list(atlas.where(quantity="repeat_well").sort_values("value")["corpus"])


def _by_corpus(atlas: Results, columns: Mapping[str, tuple[str, str]]) -> str:
    """A line for each corpus. `columns` gives each heading its quantity and model."""
    rows = ([c, *(atlas.cell(q, corpus=c, model=m) for q, m in columns.values())] for c in _by_repeat_well(atlas))
    return markdown(["Corpus", *columns], rows)


def _beside_the_paper(found: Results, *lines: tuple[str, str, str]) -> str:
    """A line for each quantity, model and control, followed by the published figure where there is one."""
    rows = []
    for quantity, model, control in lines:
        cells = (found.cell(quantity, corpus=corpus, model=model, control=control) for corpus in CORPORA)
        rows.append([f"`{quantity}`", " less ".join(filter(None, (model, control))), *cells])
        if values := (PUBLISHED | PUBLISHED_LOSSES).get((model, control, quantity)):
            rows.append(["", "published", *values])
    return markdown(["Quantity", "Model", *CORPORA], rows)


def _published_on_wikitext2(quantity: str, model: str) -> str:
    column = CORPORA.index("wikitext2")
    theirs = {(key[2], key[0]): values[column] for key, values in (PUBLISHED | PUBLISHED_LOSSES).items()}
    return theirs.get((quantity, model), "")


def _full_size(*lines: tuple[str, str, str]) -> str:
    """A line for each title, quantity and model, at the best and at the last checkpoint."""
    found = Results("full_size_best"), Results("full_size_last")
    rows = (
        [title, *(each.cell(quantity, model=model) for each in found), _published_on_wikitext2(quantity, model)]
        for title, quantity, model in lines
    )
    return markdown(["", "Best validation loss, step 1,250", "Last, step 5,000", "Published"], rows)


def _sizes(found: Results, *lines: tuple[str, str, str]) -> str:
    """A line for each title, quantity and model, at each depth of sizes.sh. A gap also has its slope."""
    rows = (
        [title, *found.trend("layers", quantity, model), _published_on_wikitext2(quantity, model)]
        for title, quantity, model in lines
    )
    depths = (f"{layers} layers" for layers in found.along("layers", REAL))
    return markdown(["", *depths, "Slope", "Published"], rows)


def _sentences(paper: Results, ablation: Results) -> str:
    cases = {
        "the true paragraphs and sentences (`hierarchical`)": (paper, REAL),
        "random paragraphs, and the true sentences (`random_axial`)": (paper, RANDOM),
        "random paragraphs, and no sentences": (ablation, f"{RANDOM} [sentence.rule=constant]"),
        "neither (`rope`)": (paper, "rope"),
    }
    rows = (
        [told, *(found.cell(quantity, corpus=PICTURED, model=model) for quantity in ("depth_true", "loss"))]
        for told, (found, model) in cases.items()
    )
    return markdown(["On Python, a model that is told", "Depth across the true boundaries", "Loss"], rows)


def _planted(found: Results, *quantities: str) -> str:
    corpus = "planted [strength={}, persistence={}, paragraph_words={}]".format
    rows = ([*map(str, case), *(found.cell(q, corpus=corpus(*case)) for q in quantities)] for case in _PLANTED)
    return markdown(["Strength", "Persistence", "Words", *(f"`{q}`" for q in quantities)], rows)


def figure() -> Figure:
    atlas = Results("atlas")
    curves = {
        "told the true paragraphs": atlas.where(quantity="u_true", model=REAL),
        "told random ones": atlas.where(quantity="u_true", model=RANDOM),
    }
    palette = Palette(dict(zip(curves, (REAL, RANDOM), strict=True)))
    titles = ["Attention falls beyond a token's own paragraph", "The gap between the two models, in nine corpora"]
    drawn, (left, right) = panels(titles, size=(4.8, 3.4))
    for name, rows in curves.items():
        draw_curves(left, rows.assign(model=name), palette, baseline=0, label=name)
    left.legend(title="Models of Python source,", frameon=False)
    left.set(xlabel="true paragraphs back", ylabel="log attention, less that in its own paragraph")
    scatter(right, atlas.where(quantity="repeat_well"), atlas.where(quantity="gap_within"))
    right.set(
        xlabel="repeat well of the text (negative: words gather in paragraphs)",
        ylabel="gap in depth (negative: true labels deepen it)",
    )
    return drawn


def tables() -> dict[str, str]:
    atlas, paper, planted = map(Results, ("atlas", "paper", "planted"))
    columns = {
        "Repeat well": ("repeat_well", ""),
        "Gap": ("gap_within", REAL),
        "Shared part": ("depth_true", RANDOM),
        "Coordinate's part": ("gap_true", REAL),
        "Loss gap": ("loss_gap", REAL),
    }
    return {
        "atlas": _by_corpus(atlas, columns),
        "paper": _beside_the_paper(
            paper,
            *(("u_star", model, "") for model in (REAL, RANDOM)),
            ("gap", REAL, RANDOM),
            *(("gap_within", REAL, control) for control in (RANDOM, PERIODIC)),
            ("loss_gap", REAL, "rope"),
            *((edit, model, "") for edit in ("merge", "split") for model in (REAL, RANDOM)),
            *((f"{rule}_minus_real", REAL, "") for rule in ("periodic", "random", "constant")),
            ("depth_within_change", REAL, ""),
        ),
        "full_size": _full_size(
            ("U* of `hierarchical`", "u_star", REAL),
            ("U* of `random_axial`", "u_star", RANDOM),
            ("Gap in U*", "gap", REAL),
            ("Gap in the lowest U", "gap_u_min", REAL),
            ("Depth of `hierarchical`", "depth_within", REAL),
            ("Gap in depth", "gap_within", REAL),
            ("Coordinate's part", "gap_true", REAL),
            ("Effect of a merge", "merge", REAL),
            ("Effect of a split", "split", REAL),
            ("Loss of `hierarchical`", "loss", REAL),
            ("Gap in loss", "loss_gap", REAL),
        ),
        "sizes": _sizes(
            Results("sizes"),
            ("U* of `hierarchical`", "u_star", REAL),
            ("U* of `random_axial`", "u_star", RANDOM),
            ("Gap in U*", "gap", REAL),
            ("Gap in the lowest U", "gap_u_min", REAL),
            ("Gap in depth", "gap_within", REAL),
            ("Coordinate's part", "gap_true", REAL),
            ("Effect of a merge", "merge", REAL),
            ("Effect of a split", "split", REAL),
            *((f"Cost of {rule} labels", f"{rule}_minus_real", REAL) for rule in ("periodic", "random", "constant")),
            ("Loss saved on a repeat", "saved_near", REAL),
            ("Loss of `hierarchical`", "loss", REAL),
            ("Gap in loss", "loss_gap", REAL),
        ),
        "sentences": _sentences(paper, Results("sentences")),
        "planted": _planted(planted, "repeat_well", "gap_within", "loss_gap"),
    }
