"""Write the tables and figures of docs/leaderboard.md, results.md and pretrained.md from the CSV files in this folder.

Given the `reports` folder that the scripts here wrote, first take the results that it has.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from hrope.analyses.corpus_stats import scatter
from hrope.benchmark.leaderboard import LEADERBOARD_FILE
from hrope.benchmark.summary import CONTROL_AGAINST_BASELINE, SCORES
from hrope.evaluation.plots import RC, Palette, draw_curves, panels
from hrope.evaluation.ranking import Ranking, Standing, ranked_figure
from hrope.evaluation.tables import TableLine, estimate
from hrope.report.sections import PUBLISHED

HERE = Path(__file__).parent
PAGES = [HERE.parent / f"{name}.md" for name in ("leaderboard", "results", "pretrained")]
PUBLISHED_LOSSES = {  # 2.720, 5.758 and 5.922 under a constant label, less 2.383, 5.411 and 5.622 under the true ones
    ("hierarchical", "", "constant_minus_real"): ("+0.337", "+0.347", "+0.300"),
}
CORPORA = ("python_stdlib", "wikitext2", "openwebtext")  # in the order of the published figures
REAL, RANDOM, PERIODIC, UNROTATED = "hierarchical", "random_axial", "periodic_axial", "sentence_axial"

_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
_UNSIGNED = re.compile(r"loss_[a-z]+$|loss$|saved_near$")
_DEPTHS = r"loss_gap|(depth|gap)_(within|true)"
_WELLS = _DEPTHS + r"|loss|u_star|u_min|gap(_u_min)?"
_EDITS = r"(merge|split)(_true)?(_gap)?"
_WITH_SEEDS = "sizes", "longer"
_KEPT = {  # for each report, the quantities that are committed: pooled, and by run too in those above
    "atlas": _WELLS + r"|repeat_well|lexical_excess|length_[a-z]+|.*_by_.*_(rho|p|error)",
    "paper": rf"{_WELLS}|{_EDITS}|spread.*|(depth_within|u_star|u_min)_change(_gap)?|loss_(real|constant)|.*_minus_.*",
    "sizes": rf"({_WELLS}|{_EDITS}|saved_near(_gap)?|.*_minus_.*)(_slope)?",
    "longer": r"(loss|saved_near)(_gap)?(_slope)?",
    "sentences": r"(loss|depth_true)(_contrast)?",
    "planted": r"loss_gap|gap_(within|true)|repeat_well",
    "graft": rf"loss(_gap)?|{_EDITS}",
}
_KEPT_OF_BENCHMARK = rf"({'|'.join(SCORES)})(_gap)?|accuracy|loss_beyond|(best_)?validation_loss"
_KEPT_OF_BENCHMARK += "|parameters|speed|seeds_solved|setting"
_COLUMNS = {"loss": "Loss", "best_loss_beyond": "Loss beyond", "saved_near": "Loss saved"}
_MARKS = {"yes": " ▲", "no": " ▼", "equivalent": " ≈"}
_PICTURED = "python_stdlib"
_PLANTED = (0, 0, 24), (0.4, 0.7, 24), (0.4, 0, 12), (0.4, 0, 24), (0.4, 0, 48), (0.8, 0, 24)
_AGREEMENT = {
    "default": "nothing",
    "code_prefix": "a line of Python as the prefix",
    "short_prefix": "a prefix of one token",
    "same_ending": "phrases that all end in the same token",
    "mean_pooling": "the mean over a phrase's tokens",
    "one_template": "phrases that differ in one early word",
}
_PUBLISHED_ERRORS = {  # PaTH's table for flip-flop, in percent: as trained, sparse and dense
    "rope": ("6.9", "40.3", "0.01"),
    "stick_breaking": ("9.6", "38.9", "0"),
    "fox": ("8.3", "36.3", "0"),
    "path": ("0", "0.0001", "0"),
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
            wanted &= table["run"].isna() | (name in _WITH_SEEDS)
            table[wanted].to_csv(HERE / f"{name}.csv", index=False, float_format="%.5g")
    for name in ("leaderboard", "flip_flop", "convolution"):
        for source in sorted((reports / name).rglob("results.csv")):
            _add_part(pd.read_csv(source), HERE / f"{name}.csv")
    for source in sorted((reports / "leaderboard").rglob("results.csv")):
        ship(pd.read_csv(source), LEADERBOARD_FILE)
    if not (reports / "smollm2").exists():
        return
    parts = []
    for name in ("smollm2", "pythia", "gpt2", *(f"agreement_{case}" for case in _AGREEMENT)):
        table = pd.read_csv(reports / name / "results.csv", dtype=str).assign(report=name)
        wanted = table["quantity"].str.startswith("agreement") if name.startswith("agreement") else True
        parts.append(table[table["run"].isna() & wanted])
    pd.concat(parts).to_csv(HERE / "pretrained.csv", index=False)


def ship(part: pd.DataFrame, file: Path) -> None:
    """Put the encodings of one benchmark, without their controls, into the leaderboard that the package has."""
    keys = ["model", "corpus", "quantity"]
    runs = part[part["quantity"].isin(SCORES) & part["run"].notna() & part["x"].isna()]
    runs = runs[~runs["model"].str.startswith("random_")].dropna(subset="value")
    table = runs.groupby(keys, sort=False)["value"].agg(value="mean", lowest="min", highest="max").reset_index()
    settings = part[part["quantity"] == "setting"].rename(columns={"variant": "setting"})
    table = table.merge(settings[["model", "corpus", "setting"]])
    earlier = pd.read_csv(file)
    kept = earlier[~earlier["model"].isin(table["model"])]
    pd.concat([kept, table] if len(kept) else [table]).to_csv(file, index=False, float_format="%.4f")


def _add_part(part: pd.DataFrame, file: Path) -> None:
    """Put one benchmark's rows in place of those of its arms. Each arm's verdicts are corrected by themselves."""
    is_score = part["quantity"].isin(SCORES)
    wanted = part["quantity"].str.fullmatch(_KEPT_OF_BENCHMARK) & (part["run"].isna() | is_score)
    table = part[wanted & ~((part["analysis"] == "length") & part["x"].notna())]
    if file.exists():
        earlier = pd.read_csv(file)
        table = pd.concat([earlier[~earlier["model"].isin(part["model"])], table], ignore_index=True)
    rope_first = table.sort_values("model", key=lambda models: models != "rope", kind="stable")
    rope_first.convert_dtypes().to_csv(file, index=False, float_format="%.8g")


class Results:
    """The pooled rows of one of the CSV files here."""

    def __init__(self, name: str) -> None:
        table = pd.read_csv(HERE / f"{name}.csv", dtype={"model": str, "control": str})
        self.rows = table[table["run"].isna()].fillna({"model": "", "control": ""})

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]

    def cell(self, quantity: str, signed: bool = True, **values: object) -> str:
        (row,) = self.where(quantity=quantity, **values).itertuples()
        return estimate(row, signed and (quantity == "loss_gap" or not _UNSIGNED.match(quantity)))

    def along(self, setting: str, model: str) -> dict[int, str]:
        """The model's label at each value of a trend's setting, from the smallest up."""
        found = (re.match(rf"{model} \[.*\b{setting}=(\d+).*", label) for label in self.rows["model"])
        return dict(sorted({int(match[1]): match[0] for match in found if match}.items()))

    def trend(self, setting: str, quantity: str, model: str) -> list[str]:
        """A cell for each value of the setting, and then the slope, which is empty if the quantity has none."""
        cells = (self.cell(quantity, model=label) for label in self.along(setting, model).values())
        slopes = self.where(quantity=f"{quantity}_slope", model=model, status="ok").itertuples()
        return [*cells, "".join(map(estimate, slopes))]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(line).replace("*", r"\*") + " |\n" for line in lines)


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


def _longer(found: Results) -> str:
    """The loss and the copying at each budget of longer.sh: RoPE's own, and each other encoding's less RoPE's."""
    rows = []
    for quantity in ("loss", "saved_near"):
        rows.append([f"{_COLUMNS[quantity]}: `rope`", *found.trend("steps", quantity, "rope")])
        for model in ("t5", REAL):
            rows.append([f"`{model}` less `rope`", *found.trend("steps", f"{quantity}_gap", model)])
    return markdown(["", *(f"{steps:,} steps" for steps in found.along("steps", "rope")), "Slope"], rows)


def _sentences(paper: Results, ablation: Results) -> str:
    cases = {
        "the true paragraphs and sentences (`hierarchical`)": (paper, REAL),
        "random paragraphs, and the true sentences (`random_axial`)": (paper, RANDOM),
        "random paragraphs, and no sentences": (ablation, f"{RANDOM} [sentence.rule=constant]"),
        "neither (`rope`)": (paper, "rope"),
    }
    rows = (
        [told, *(found.cell(quantity, corpus=_PICTURED, model=model) for quantity in ("depth_true", "loss"))]
        for told, (found, model) in cases.items()
    )
    return markdown(["On Python, a model that is told", "Depth across the true boundaries", "Loss"], rows)


class Scores:
    """The pooled rows of a benchmark's results, by arm and score."""

    def __init__(self, results: pd.DataFrame) -> None:
        self.rows = results[results["run"] == ""]
        self.judged = self.where(control="rope")[lambda rows: rows["question"] != CONTROL_AGAINST_BASELINE.text]
        self.arms = ["rope", *self.judged["model"].unique()]  # without the controls that only follow a win
        self.titles = {
            (corpus, quantity): score.title.format(corpus)
            for quantity, score in SCORES.items()
            for corpus in self.where(quantity=quantity)["corpus"].unique()
        }

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]

    def one(self, **values: object) -> TableLine | None:
        return next(self.where(**values).itertuples(), None)

    def gaps(self, arm: str, corpus: str, quantity: str) -> list[TableLine]:
        """The arm's score less RoPE's, then less its control's."""
        rows = self.where(model=arm, corpus=corpus, quantity=f"{quantity}_gap").itertuples()
        return sorted(rows, key=lambda row: row.control != "rope")

    def learning_rate(self, arm: str, corpus: str) -> str:
        """The best learning rate, with a star if it is the lowest or the highest that was tried."""
        best = self.where(model=arm, corpus=corpus, quantity="best_validation_loss")["x"].item()
        tried = self.where(model=arm, corpus=corpus, quantity="validation_loss")["x"]
        return f"{best:g}" if tried.min() < best < tried.max() else f"{best:g}*"

    def ranking(self, corpus: str, quantity: str) -> Ranking:
        standings = []
        for arm in self.arms:
            if score := self.one(model=arm, corpus=corpus, quantity=quantity):
                standings.append(Standing(arm, score, {gap.control: gap for gap in self.gaps(arm, corpus, quantity)}))
        higher_is_better = SCORES[quantity].higher_is_better
        return Ranking(self.titles[corpus, quantity], "rope", higher_is_better, standings, not higher_is_better)


def _scores(name: str) -> Scores:
    texts = "run", "control", "verdict"
    return Scores(pd.read_csv(HERE / f"{name}.csv", dtype=dict.fromkeys(texts, str)).fillna(dict.fromkeys(texts, "")))


def _heading(corpus: str, quantity: str) -> str:
    return _COLUMNS.get(quantity, f"`{corpus}`")


def _leaderboard(scores: Scores) -> str:
    """A line for each arm and a column for each score. A mark stands for the verdict against RoPE."""

    def cell(arm: str, corpus: str, quantity: str) -> str:
        row = scores.one(model=arm, corpus=corpus, quantity=quantity)
        if row is None or row.status != "ok":
            return "none"
        gap = scores.one(model=arm, corpus=corpus, quantity=f"{quantity}_gap", control="rope")
        mark = _MARKS.get(gap.verdict, "") if gap else ""
        return f"{row.value:.{2 if quantity == 'mean_accuracy' else 3}f}{mark}"

    def cost(arm: str) -> list[str]:
        own, ropes = (scores.where(model=name, quantity="parameters")["value"].item() for name in (arm, "rope"))
        return [f"{own - ropes:+,.0f}", f"{scores.where(model=arm, quantity='speed')['value'].item():.2f}"]

    names = [_heading(*score) for score in scores.titles]
    rows = ([f"`{arm}`", *(cell(arm, *score) for score in scores.titles), *cost(arm)] for arm in scores.arms)
    return markdown(["Encoding", *names, "Parameters", "Speed"], rows)


def _decided(scores: Scores) -> str:
    verdicts = scores.judged["verdict"][lambda verdicts: verdicts != ""]
    better, worse, equivalent = ((verdicts == verdict).sum() for verdict in _MARKS)
    return (
        f"Of {len(verdicts)} comparisons with RoPE, **{verdicts.isin(_MARKS).mean():.0%} are decided**: "
        f"{better} are better, {worse} worse and {equivalent} equivalent.\n"
    )


def _differences(scores: Scores, columns: Mapping[str, tuple[str, str]]) -> str:
    """A line for each score. `columns` gives each heading an arm, and the arm whose score is taken from it."""

    def cell(arm: str, control: str, corpus: str, quantity: str) -> str:
        gap = scores.one(model=arm, control=control, corpus=corpus, quantity=f"{quantity}_gap")
        return estimate(gap) + _MARKS.get(gap.verdict, "") if gap else ""

    rows = ([_heading(*score), *(cell(*arms, *score) for arms in columns.values())] for score in scores.titles)
    return markdown(["Score", *columns], rows)


def _flip_flop(scores: Scores) -> str:
    rows = []
    for arm, published in _PUBLISHED_ERRORS.items():
        sizes = scores.where(model=arm, quantity="accuracy").sort_values("x")
        errors = 100 * (1 - sizes[["value", "ci_high", "ci_low"]].to_numpy())
        ours = (f"{error:.1f} [{low:.1f}, {high:.1f}]" for error, low, high in errors)
        rows.append([f"`{arm}`", scores.learning_rate(arm, "published"), *ours, ", ".join(published)])
    return markdown(["Encoding", "Learning rate", "As trained", "Sparse", "Dense", "Published"], rows)


def _convolution(scores: Scores) -> str:
    def line(arm: str) -> list[str]:
        sizes = (f"{value:.2f}" for value in scores.where(model=arm, quantity="accuracy")["value"])
        gaps = [estimate(gap) for gap in scores.gaps(arm, "flip_flop", "mean_accuracy")]
        mean = estimate(scores.one(model=arm, quantity="mean_accuracy"), False)
        return [f"`{arm}`", scores.learning_rate(arm, "flip_flop"), ", ".join(sizes), mean, "".join(gaps)]

    header = ["Encoding", "Learning rate", "At sizes 1, 2, 4", "Their mean", "Less `rope`'s"]
    return markdown(header, map(line, scores.arms))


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


def _geometry(models: Results) -> str:
    def cell(quantity: str, report: str, layer: int) -> str:
        return models.cell(quantity, False, report=report, **({} if quantity == "rank" else {"layer": layer}))

    rows = ([f"`{q}`", cell(q, "smollm2", 15), cell(q, "pythia", 3), x] for q, x in _PUBLISHED_GEOMETRY.items())
    return markdown(["Quantity", "SmolLM2-135M, layer 15", "pythia-70m, layer 3", "Published, Qwen2.5-3B"], rows)


def _planted(found: Results, *quantities: str) -> str:
    corpus = "planted [strength={}, persistence={}, paragraph_words={}]".format
    rows = ([*map(str, case), *(found.cell(q, corpus=corpus(*case)) for q in quantities)] for case in _PLANTED)
    return markdown(["Strength", "Persistence", "Words", *(f"`{q}`" for q in quantities)], rows)


def _graft(found: Results, *quantities: str) -> str:
    """A line for each control that `hierarchical` is set against."""

    def cell(quantity: str, control: str) -> str:
        return "".join(map(estimate, found.where(quantity=quantity, status="ok", control=control).itertuples()))

    lines = ([control, *(cell(quantity, control) for quantity in quantities)] for control in (RANDOM, UNROTATED))
    return markdown(["Control", *(f"`{quantity}`" for quantity in quantities)], lines)


def tables() -> Mapping[str, Callable[[], str]]:
    def among(rows: pd.DataFrame, pattern: str) -> pd.DataFrame:
        return rows[rows["quantity"].str.fullmatch(pattern)]

    atlas, paper, planted, graft, models = map(Results, ("atlas", "paper", "planted", "graft", "pretrained"))
    columns = {
        "Repeat well": ("repeat_well", ""),
        "Gap": ("gap_within", REAL),
        "Shared part": ("depth_true", RANDOM),
        "Coordinate's part": ("gap_true", REAL),
        "Loss gap": ("loss_gap", REAL),
    }
    return {
        "leaderboard": lambda: _leaderboard(_scores("leaderboard")),
        "decided": lambda: _decided(_scores("leaderboard")),
        "boundaries": lambda: _differences(
            _scores("leaderboard"),
            {
                "True: `rope_2d`": ("rope_2d", "rope"),
                "Learned: `auto_2d`": ("auto_2d", "rope"),
                "Random: `random_rope_2d`": ("random_rope_2d", "rope"),
            },
        ),
        "controls": lambda: _differences(
            _scores("leaderboard"),
            {"`rope_2d`": ("rope_2d", "random_rope_2d"), "`hierarchical`": (REAL, RANDOM)},
        ),
        "flip_flop": lambda: _flip_flop(_scores("flip_flop")),
        "convolution": lambda: _convolution(_scores("convolution")),
        "atlas": lambda: _by_corpus(atlas, columns),
        "paper": lambda: _beside_the_paper(
            paper,
            *(("u_star", model, "") for model in (REAL, RANDOM)),
            ("gap", REAL, RANDOM),
            *(("gap_within", REAL, control) for control in (RANDOM, PERIODIC)),
            ("loss_gap", REAL, "rope"),
            *((edit, model, "") for edit in ("merge", "split") for model in (REAL, RANDOM)),
            *((f"{rule}_minus_real", REAL, "") for rule in ("periodic", "random", "constant")),
            ("depth_within_change", REAL, ""),
        ),
        "full_size": lambda: _full_size(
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
        "sizes": lambda: _sizes(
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
        "longer": lambda: _longer(Results("longer")),
        "sentences": lambda: _sentences(paper, Results("sentences")),
        "planted": lambda: _planted(planted, "repeat_well", "gap_within", "loss_gap"),
        "graft": lambda: _graft(graft, "merge_true_gap", "loss_gap"),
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
    with matplotlib.rc_context(RC):
        _atlas_figure(Results("atlas")).savefig(HERE / "atlas.png", dpi=120)
        scores = _scores("leaderboard")
        ranked_figure([scores.ranking(*score) for score in scores.titles]).savefig(HERE / "leaderboard.png", dpi=120)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        collect(Path(sys.argv[1]))
    draw()
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
