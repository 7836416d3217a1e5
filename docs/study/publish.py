"""Write the tables of docs/results.md from the CSV files in this folder.

Given the `reports` folder that the scripts here wrote, first take the results and figures that it has.
"""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import matplotlib
import pandas as pd

from hrope.analyses.corpus_stats.atlas import scatter
from hrope.evaluation.plots import RC, panels
from hrope.evaluation.tables import estimate
from hrope.report import published

HERE = Path(__file__).parent
PAGES = HERE.parent / "results.md", HERE.parent / "pretrained.md"
CORPORA = ("python_stdlib", "wikitext2", "openwebtext")  # in the order of the published figures
REAL, RANDOM, UNROTATED = "hierarchical", "random_axial", "sentence_axial"
BASE = "the base, before training"

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
_DEFAULTS = re.compile(r"indexing=nested(, )?|(, )?paragraph\.top=1\b")
_UNSIGNED = re.compile(r"loss_[a-z]+$|loss$|location|spread|length_[a-z]+$|.*half_lag$")
_FILES = {
    "main/results.csv": "results.csv",
    "main/figures/well.png": "well.png",
    "main/figures/effects.png": "effects.png",
    "variants/results.csv": "variants.csv",
    "variants/figures/dose.png": "dose.png",
}
_PLANTED = (0, 0, 24), (0.4, 0.7, 24), (0.4, 0, 12), (0.4, 0, 24), (0.4, 0, 48), (0.8, 0, 24)
_KEPT = r"(loss|(depth|gap)_(within|true)|u_star)(_gap|_change|_contrast)*|repeat_well|length_mean|gap_by_.*"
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
    for source, name in _FILES.items():
        if (reports / source).exists():
            shutil.copyfile(reports / source, HERE / name)
    if (planted := reports / "planted/results.csv").exists():
        table = pd.read_csv(planted).convert_dtypes()
        kept = table[table["run"].isna() & table["quantity"].str.fullmatch(_KEPT)]
        kept.to_csv(HERE / "planted.csv", index=False, float_format="%.5g")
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
    """The rows that pool seeds, with the default settings left out of the models' labels."""

    def __init__(self, path: Path) -> None:
        table = pd.read_csv(path, dtype={"model": str, "control": str})
        self.rows = table[table["run"].isna()].fillna({"model": "", "control": ""})
        for column in ("model", "control"):
            self.rows[column] = self.rows[column].map(lambda label: _DEFAULTS.sub("", label).removesuffix(" []"))

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]

    def cell(self, quantity: str, signed: bool = True, **values: object) -> str:
        (row,) = self.where(quantity=quantity, **values).itertuples()
        return estimate(row, signed and (quantity == "loss_gap" or not _UNSIGNED.match(quantity)))

    def lowest_dose(self, model: str, corpus: str) -> str:
        curve = self.where(quantity="dose", model=model, corpus=corpus)
        lowest = curve.loc[curve["value"].idxmin()]
        return f"{lowest['x']:.0f}: {self.cell('dose', model=model, corpus=corpus, x=lowest['x'])}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(line).replace("*", r"\*") + " |\n" for line in lines)


def by_corpus(study: Results, *lines: tuple[str, str, str]) -> str:
    """A line for each quantity, model and control, followed by the published figure where there is one."""
    rows = []
    for quantity, model, control in lines:
        cells = (study.cell(quantity, corpus=corpus, model=model, control=control) for corpus in CORPORA)
        rows.append([f"`{quantity}`", " less ".join(filter(None, (model, control))), *cells])
        for figure in published.FIGURES:
            if (figure.quantity, figure.model, figure.control) == (quantity, model, control):
                rows.append(["", "published", *figure.values])
    return markdown(["Quantity", "Model", *CORPORA], rows)


def _statistics(study: Results) -> str:
    own = study.where(analysis="corpus_stats", control="", corpus=CORPORA[0])["quantity"]
    return markdown(["Statistic", *CORPORA], ([f"`{q}`", *(study.cell(q, corpus=c) for c in CORPORA)] for q in own))


def _variants(study: Results) -> str:
    rows = []
    for model in study.where(quantity="u_star", corpus="wikitext2")["model"]:
        cells = [study.cell(quantity, corpus="wikitext2", model=model) for quantity in ("u_star", "location", "u_min")]
        rows.append([model, *cells, study.cell("loss", corpus="wikitext2", model=model)])
    return markdown(["WikiText-2", "U*", "Location", "Lowest U", "Loss"], rows)


def _places(study: Results, variants: Results) -> str:
    cases = [(study, model, corpus) for model in (REAL, RANDOM) for corpus in CORPORA]
    cases += [(variants, f"{REAL} [paragraph.top={top}]", "wikitext2") for top in (0.5, 2)]
    rows = ([m, c, found.cell("location", model=m, corpus=c), found.lowest_dose(m, c)] for found, m, c in cases)
    return markdown(["Model", "Corpus", "The well's location", "The lowest dose, and its change"], rows)


def _single(rows: pd.DataFrame, signed: bool) -> str:
    names = (" against ".join(filter(None, (row.model, row.control))) for row in rows.itertuples())
    cells = ([f"`{r.quantity}`", name, estimate(r, signed)] for name, r in zip(names, rows.itertuples(), strict=True))
    return markdown(["Quantity", "Model", "Value"], cells)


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


def _planted_figure(found: Results) -> None:
    labels = {"repeat_well": "repeat well of the text", "length_mean": "mean paragraph length, in tokens"}
    rows = found.rows.assign(corpus=found.rows["corpus"].str.replace(r"[a-z_]+[ =]|[][]", "", regex=True))
    with matplotlib.rc_context(RC):
        figure, axes = panels(["", ""], size=(4.6, 3.3))
        for ax, (name, label) in zip(axes, labels.items(), strict=True):
            scatter(ax, rows[rows["quantity"] == name], rows[rows["quantity"] == "gap_within"])
            ax.set(xlabel=label, ylabel="gap in depth")
        figure.savefig(HERE / "planted.png", dpi=120)


def _graft(found: Results, column: str, names: Sequence[str], quantities: Sequence[str]) -> str:
    """A line for each model, or for each control that `hierarchical` is set against."""

    def cell(quantity: str, name: str) -> str:
        rows = found.where(quantity=quantity, status="ok", **{column: name})
        return "".join(estimate(row, quantity != "loss") for row in rows.itertuples())

    lines = ([name, *(cell(quantity, name) for quantity in quantities)] for name in names)
    return markdown([column.capitalize(), *(f"`{quantity}`" for quantity in quantities)], lines)


def tables(
    study: Results, variants: Results, models: Results, planted: Results, graft: Results
) -> Mapping[str, Callable[[], str]]:
    def among(rows: pd.DataFrame, pattern: str) -> pd.DataFrame:
        return rows[rows["quantity"].str.fullmatch(pattern)]

    edits = [(kind + form, REAL, "") for form in ("", "_anchored") for kind in ("merge", "split")]
    orders = ("periodic_minus_real", "random_minus_periodic", "constant_minus_random")
    return {
        "edits": lambda: by_corpus(
            study, *edits, ("merge", RANDOM, ""), ("split", RANDOM, ""), ("merge_gap", REAL, RANDOM)
        ),
        "depths": lambda: by_corpus(
            study, ("u_star", REAL, ""), ("u_star", RANDOM, ""), ("gap", REAL, RANDOM), ("u_min", "rope", "")
        ),
        "spread": lambda: _single(among(study.where(analysis="well"), "spread(_ratio)?"), False),
        "shuffle": lambda: by_corpus(
            study,
            *(("u_star_change", model, "") for model in (REAL, RANDOM)),
            ("u_star_change_gap", REAL, RANDOM),
            ("u_min_change", "rope", ""),
        ),
        "losses": lambda: by_corpus(
            study,
            *((quantity, REAL, "") for quantity in ("loss_real", "loss_constant", *orders)),
            *(("loss_gap", REAL, control) for control in (RANDOM, "rope")),
        ),
        "statistics": lambda: _statistics(study),
        "places": lambda: _places(study, variants),
        "variants": lambda: _variants(variants),
        "indexing": lambda: _single(
            pd.concat(
                variants.where(quantity="gap", model=REAL + indexing, control=RANDOM + indexing)
                for indexing in ("", " [indexing=global]")
            ),
            True,
        ),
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
    makers = tables(
        *(Results(HERE / f"{name}.csv") for name in ("results", "variants", "pretrained", "planted", "graft"))
    )
    return _TABLE.sub(lambda found: found[1] + makers[found[2]]() + found[3], page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        collect(Path(sys.argv[1]))
    _planted_figure(Results(HERE / "planted.csv"))
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
