"""Write the tables and figures of docs/results.md and docs/pretrained.md from the CSV files in this folder.

Given the `reports` folder that the scripts here wrote, first take the results that it has.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from hrope.analyses.corpus_stats.atlas import scatter
from hrope.evaluation.plots import RC, Palette, draw_curves, panels
from hrope.evaluation.tables import estimate
from hrope.report import published

HERE = Path(__file__).parent
PAGES = HERE.parent / "results.md", HERE.parent / "pretrained.md"
CORPORA = ("python_stdlib", "wikitext2", "openwebtext")  # in the order of the published figures
REAL, RANDOM, UNROTATED = "hierarchical", "random_axial", "sentence_axial"
BASE = "the base, before training"

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
_UNSIGNED = re.compile(r"loss_[a-z]+$|loss$")
_DEPTHS = r"loss_gap|(depth|gap)_(within|true)"
_KEPT = {  # for each report, the quantities whose pooled rows are committed
    "atlas": _DEPTHS
    + r"|loss|u_star|u_min|gap(_u_min)?|repeat_well|lexical_excess|length_[a-z]+|more_.*|.*_by_.*_(rho|p|error)",
    "steps": _DEPTHS,
    "bases": rf"({_DEPTHS}|loss|u_star|gap)(_contrast)?",
    "larger": _DEPTHS + "|loss",
    "flat": "loss_gap",
    "paper": r"(merge|split)(_true)?(_gap)?|depth_within_change(_gap)?|loss_(real|constant)|.*_minus_.*",
    "planted": r"(loss|(depth|gap)_(within|true)|u_star)(_gap|_change|_contrast)*|repeat_well|length_mean|gap_by_.*",
}
_PICTURED = "python_stdlib"
_PARTS = {"gap": "Gap", "text": "Text's part", "coordinate": "Coordinate's part"}
_PLANTED = (0, 0, 24), (0.4, 0.7, 24), (0.4, 0, 12), (0.4, 0, 24), (0.4, 0, 48), (0.8, 0, 24)
_KEPT_OF_GRAFT = r"(loss|(u|depth|gap)_(within|true)|(merge|split)(_true)?)(_gap)?"
_AGREEMENT = {
    "default": "nothing",
    "code_prefix": "a line of Python as the prefix",
    "short_prefix": "a prefix of one token",
    "same_ending": "phrases that all end in the same token",
    "mean_pooling": "the mean over a phrase's tokens",
    "one_template": "phrases that differ in one early word",
}
_PUBLISHED_GEOMETRY = {  # Qwen2.5-3B, layer 15; transport from layer 20 to 21
    "rank": "42",
    "agreement": "0.99",
    "vector_cosine": "0.912",
    "gram_cosine": "0.941",
    "vector_error": "0.392",
    "gram_error": "0.338",
    "perturbed_mean": "0.895",
    "perturbed_best": "0.907",
    "constant_cosine": "",
    "vector_cosine_block": "",
    "constant_cosine_block": "",
    "transport_reduced_error": "0.0040",
    "transport_full_error": "0.0343",
    "transport_projection_error": "0.0341",
}


def collect(reports: Path) -> None:
    for name, quantities in _KEPT.items():
        if (source := reports / name / "results.csv").exists():
            table = pd.read_csv(source).convert_dtypes()
            pictured = table["quantity"].isin(["u_true", "u_within"]) & (table["corpus"] == _PICTURED)
            wanted = table["quantity"].str.fullmatch(quantities) | (pictured & (name == "atlas"))
            table[table["run"].isna() & wanted].to_csv(HERE / f"{name}.csv", index=False, float_format="%.5g")
    if (reports / "graft_base").exists():
        table = pd.concat(
            [pd.read_csv(reports / n / "results.csv") for n in ("graft", "graft_base")], ignore_index=True
        )
        table["model"] = table["model"].mask(table["step"] == 0, BASE)
        kept = table[table["run"].isna() & table["quantity"].str.fullmatch(_KEPT_OF_GRAFT)].convert_dtypes()
        kept.to_csv(HERE / "graft.csv", index=False, float_format="%.5g")
    if not (reports / "smollm2").exists():
        return
    parts = []
    for name in ("smollm2", "pythia", "gpt2", *(f"agreement_{case}" for case in _AGREEMENT)):
        table = pd.read_csv(reports / name / "results.csv", dtype=str).assign(report=name)
        wanted = table["quantity"].str.startswith("agreement") if name.startswith("agreement") else True
        parts.append(table[table["run"].isna() & wanted])
    pd.concat(parts).to_csv(HERE / "pretrained.csv", index=False)


class Results:
    """The rows of one of the CSV files here."""

    def __init__(self, name: str) -> None:
        table = pd.read_csv(HERE / f"{name}.csv", dtype={"model": str, "control": str})
        self.rows = table.fillna({"model": "", "control": ""})

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]

    def cell(self, quantity: str, signed: bool = True, **values: object) -> str:
        (row,) = self.where(quantity=quantity, **values).itertuples()
        return estimate(row, signed and (quantity == "loss_gap" or not _UNSIGNED.match(quantity)))

    def value(self, quantity: str, **values: object) -> float:
        return self.where(quantity=quantity, **values)["value"].item()


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(line).replace("*", r"\*") + " |\n" for line in lines)


def _by_repeat_well(atlas: Results) -> list[str]:
    return list(atlas.where(quantity="repeat_well").sort_values("value")["corpus"])


def _by_corpus(atlas: Results, columns: Mapping[str, tuple[str, str]]) -> str:
    """A line for each corpus. `columns` gives each heading its quantity and model."""
    rows = ([c, *(atlas.cell(q, corpus=c, model=m) for q, m in columns.values())] for c in _by_repeat_well(atlas))
    return markdown(["Corpus", *columns], rows)


def _predictors(atlas: Results) -> str:
    def cell(part: str, statistic: str) -> str:
        rho, p, error = (atlas.value(f"{part}_by_{statistic}_{measure}") for measure in ("rho", "p", "error"))
        return f"{rho:+.2f} (p = {p:.2g}); {error:.3f}"

    statistics = atlas.rows["quantity"].str.extract(r"^gap_by_(.*)_p$")[0].dropna()
    rows = [[f"`{statistic}`", *(cell(part, statistic) for part in _PARTS)] for statistic in statistics]
    rows.append(["none: the others' mean", *(f"{atlas.value(f'{part}_by_nothing_error'):.3f}" for part in _PARTS)])
    return markdown(["Statistic", *_PARTS.values()], rows)


def _larger(found: Results, columns: Mapping[str, tuple[str, str]]) -> str:
    found.rows[["model", "shape"]] = found.rows["model"].str.extract(r"(\w+) \[(.*)\]")
    columns = {"Loss": ("loss", REAL), **columns}
    shapes = found.where(quantity="loss", model=REAL).sort_values("value", ascending=False)["shape"]
    rows = ([shape, *(found.cell(q, model=model, shape=shape) for q, model in columns.values())] for shape in shapes)
    return markdown(["Python", *columns], rows)


def _losses(atlas: Results, flat: Results) -> str:
    def cells(corpus: str) -> list[str]:
        against_rope = flat.cell("loss_gap", corpus=corpus, control="rope") if corpus in CORPORA else "not run"
        return [corpus, atlas.cell("loss_gap", corpus=corpus), against_rope]

    return markdown(["Corpus", "Against random labels", "Against flat RoPE"], map(cells, _by_repeat_well(atlas)))


def _bases(found: Results) -> str:
    columns = {
        "Control's depth": ("depth_within", RANDOM),
        "Gap": ("gap_within", REAL),
        "Gap in U*": ("gap", REAL),
        "Loss gap": ("loss_gap", REAL),
    }
    found.rows[["model", "base"]] = found.rows["model"].str.extract(r"(\w+) \[paragraph.base=(\w+)")
    rows = (
        [base, str(step), *(found.cell(q, model=model, base=base, step=step) for q, model in columns.values())]
        for base in ("100", "auto")
        for step in sorted(set(found.rows["step"]))
    )
    return markdown(["Paragraph base", "Step", *columns], rows)


def _beside_the_paper(*lines: tuple[Results, str, str, str]) -> str:
    """A line for each quantity, model and control, followed by the published figure where there is one."""
    rows = []
    for found, quantity, model, control in lines:
        cells = (found.cell(quantity, corpus=corpus, model=model, control=control) for corpus in CORPORA)
        rows.append([f"`{quantity}`", " less ".join(filter(None, (model, control))), *cells])
        for figure in published.FIGURES:
            if (figure.quantity, figure.model, figure.control) == (quantity, model, control):
                rows.append(["", "published", *figure.values])
    return markdown(["Quantity", "Model", *CORPORA], rows)


def _atlas_figure(atlas: Results) -> Figure:
    curves = {
        "told the true paragraphs": atlas.where(quantity="u_true", model=REAL),
        "told random ones": atlas.where(quantity="u_true", model=RANDOM),
    }
    palette = Palette(dict(zip(curves, (REAL, RANDOM), strict=True)))
    titles = ["Attention falls beyond a token's own paragraph", "The gap between the two models, in nine corpora"]
    figure, (left, right) = panels(titles, size=(4.8, 3.4))
    for name, rows in curves.items():
        draw_curves(left, rows.assign(model=name), palette, baseline=0, label=name)
    left.legend(title="Models of Python source,", frameon=False)
    left.set(xlabel="true paragraphs back", ylabel="log attention, less that in its own paragraph")
    scatter(right, atlas.where(quantity="repeat_well"), atlas.where(quantity="gap_within"))
    right.set(
        xlabel="repeat well of the text (negative: words gather in paragraphs)",
        ylabel="gap in depth (negative: true labels deepen it)",
    )
    return figure


def _steps_figure(atlas: Results, steps: Results) -> Figure:
    names = {"gap_within": "gap", "gap_true": "coordinate's part"}
    palette, corpora = Palette(dict(zip(names.values(), (REAL, UNROTATED), strict=True))), _by_repeat_well(atlas)
    figure, axes = panels(corpora, size=(3, 1.8))
    for ax, corpus in zip(axes, corpora, strict=True):
        ax.sharey(axes[0])
        for quantity, name in names.items():
            rows = steps.where(quantity=quantity, corpus=corpus).sort_values("step")
            draw_curves(ax, rows.assign(x=rows["step"], model=name), palette, baseline=0)
    axes[-2].set(xlabel="training step")
    palette.legend(figure, names.values())
    return figure


def _geometry(models: Results) -> str:
    def cell(quantity: str, report: str, layer: int) -> str:
        return models.cell(quantity, False, report=report, **({} if quantity == "rank" else {"layer": layer}))

    rows = ([f"`{q}`", cell(q, "smollm2", 15), cell(q, "pythia", 3), x] for q, x in _PUBLISHED_GEOMETRY.items())
    return markdown(["Quantity", "SmolLM2-135M, layer 15", "pythia-70m, layer 3", "Published, Qwen2.5-3B"], rows)


def _planted(found: Results, *quantities: tuple[str, dict[str, str]]) -> str:
    rows = []
    for case in _PLANTED:
        corpus = "planted [strength={}, persistence={}, paragraph_words={}]".format(*case)
        if len(found.where(quantity=quantities[-1][0], corpus=corpus)):
            rows.append([*map(str, case), *(found.cell(q, True, corpus=corpus, **whose) for q, whose in quantities)])
    header = (f"`{q}`" + "".join(f", {model}" for model in whose.values() if model) for q, whose in quantities)
    return markdown(["Strength", "Persistence", "Words", *header], rows)


def _planted_figure(found: Results) -> Figure:
    labels = {"repeat_well": "repeat well of the text", "length_mean": "mean paragraph length, in tokens"}
    rows = found.rows.assign(corpus=found.rows["corpus"].str.replace(r"[a-z_]+[ =]|[][]", "", regex=True))
    figure, axes = panels(["", ""], size=(4.6, 3.3))
    for ax, (name, label) in zip(axes, labels.items(), strict=True):
        scatter(ax, rows[rows["quantity"] == name], rows[rows["quantity"] == "gap_within"])
        ax.set(xlabel=label, ylabel="gap in depth")
    return figure


def _graft(found: Results, column: str, names: Sequence[str], quantities: Sequence[str]) -> str:
    """A line for each model, or for each control that `hierarchical` is set against."""

    def cell(quantity: str, name: str) -> str:
        rows = found.where(quantity=quantity, status="ok", **{column: name})
        return "".join(estimate(row, quantity != "loss") for row in rows.itertuples())

    lines = ([name, *(cell(quantity, name) for quantity in quantities)] for name in names)
    return markdown([column.capitalize(), *(f"`{quantity}`" for quantity in quantities)], lines)


def tables() -> Mapping[str, Callable[[], str]]:
    def among(rows: pd.DataFrame, pattern: str) -> pd.DataFrame:
        return rows[rows["quantity"].str.fullmatch(pattern)]

    atlas, paper, planted, graft, models = map(Results, ("atlas", "paper", "planted", "graft", "pretrained"))
    parts = ("gap_within", REAL), ("depth_true", RANDOM), ("gap_true", REAL)
    columns = dict(zip(_PARTS.values(), parts, strict=True))
    return {
        "atlas": lambda: _by_corpus(atlas, {"Repeat well": ("repeat_well", ""), **columns}),
        "predictors": lambda: _predictors(atlas),
        "losses": lambda: _losses(atlas, Results("flat")),
        "larger": lambda: _larger(Results("larger"), columns),
        "paper": lambda: _beside_the_paper(
            (atlas, "u_star", REAL, ""),
            (atlas, "u_star", RANDOM, ""),
            (atlas, "gap", REAL, RANDOM),
            (atlas, "gap_u_min", REAL, RANDOM),
            *((paper, edit, model, "") for edit in ("merge", "split") for model in (REAL, RANDOM)),
            (paper, "depth_within_change", REAL, ""),
            (paper, "loss_real", REAL, ""),
            (paper, "loss_constant", REAL, ""),
            (paper, "constant_minus_real", REAL, ""),
        ),
        "bases": lambda: _bases(Results("bases")),
        "planted": lambda: _planted(planted, *((q, {}) for q in ("repeat_well", "gap_within", "gap_true", "loss_gap"))),
        "planted_checks": lambda: _planted(
            planted,
            ("depth_true", {"model": RANDOM}),
            ("depth_within_change", {"model": REAL}),
        ),
        "growth": lambda: _planted(
            planted, *((f"{gap}_contrast", {}) for gap in ("gap_within", "gap_true", "loss_gap"))
        ),
        "graft_gaps": lambda: _graft(graft, "control", (RANDOM, UNROTATED), ("gap_true", "merge_true_gap", "loss_gap")),
        "graft": lambda: _graft(
            graft, "model", (BASE, REAL, RANDOM, UNROTATED), ("loss", "depth_true", "merge_true", "split_true")
        ),
        "geometry": lambda: _geometry(models),
        "agreement": lambda: markdown(
            ["Changed", "Agreement"],
            ([x, models.cell("agreement", False, report=f"agreement_{k}", layer=15)] for k, x in _AGREEMENT.items()),
        ),
        "pythia": lambda: markdown(
            ["pythia-70m", "Value"],
            (
                [f"U({row.x:.0f})" if row.quantity == "u" else f"`{row.quantity}`", estimate(row)]
                for row in among(models.where(report="pythia"), "u|u_star|u_star_change").itertuples()
            ),
        ),
        "gpt2": lambda: markdown(
            ["GPT-2", "Value"],
            (
                [f"`{row.quantity}`" + (f" at {row.x:.0f}" if row.x > 0 else ""), estimate(row, False)]
                for row in among(models.where(report="gpt2"), "variance.*|comp.*|neigh.*|.*_error").itertuples()
                if row.x not in (2, 4, 8, 32)
            ),
        ),
    }


def filled(page: Path) -> str:
    makers = tables()
    return _TABLE.sub(lambda found: found[1] + makers[found[2]]() + found[3], page.read_text(encoding="utf-8"))


def draw() -> None:
    atlas, steps, planted = map(Results, ("atlas", "steps", "planted"))
    with matplotlib.rc_context(RC):
        _atlas_figure(atlas).savefig(HERE / "atlas.png", dpi=120)
        _steps_figure(atlas, steps).savefig(HERE / "steps.png", dpi=120)
        _planted_figure(planted).savefig(HERE / "planted.png", dpi=120)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        collect(Path(sys.argv[1]))
    draw()
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
