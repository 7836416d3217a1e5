"""The folded sections of a report: one for each analysis, and those that draw on all analyses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from hrope.evaluation.analysis import BETTER
from hrope.evaluation.engine import Results
from hrope.evaluation.plots import (
    RC,
    Palette,
    ReportFigure,
    curves_by_corpus,
    has_points,
    most_lines,
    set_logarithmic,
    wrap,
)
from hrope.evaluation.ranking import Ranking, Standing, ranked_figure, ranked_table
from hrope.evaluation.tables import Cell, Table, TableLine, joined, listing, sentence, tabulate, with_aside
from hrope.evaluation.tuning import Candidate, Search
from hrope.report.curves import learning_curves
from hrope.report.findings import all_blocks, blocks, findings_table, subject
from hrope.runs.differences import partition
from hrope.runs.run import Run

# The figures of Shuyang Xiang, arXiv 2609.23551, by model, control and quantity. Nothing is fitted to them.
# Each has a value for Python, WikiText-2 and OpenWebText. Losses depend on the tokenizer, so they are left out.
PUBLISHED = {
    ("hierarchical", "", "u_star"): ("-0.772", "-0.481", "-0.305"),
    ("random_axial", "", "u_star"): ("-0.238", "-0.220", "-0.326"),
    ("hierarchical", "random_axial", "gap"): ("[-0.578, -0.498]", "[-0.341, -0.171]", "[-0.059, +0.093]"),
}
_PUBLISHED_COLUMN = {"python_code": 0, "python_stdlib": 0, "wikitext2": 1, "openwebtext": 2}


class Section(NamedTuple):
    title: str
    tables: Iterable[Table]
    figures: Iterable[ReportFigure] = ()


@matplotlib.rc_context(RC)
def sections(results: Results) -> list[Section]:
    """Make every table and figure of a report, apart from its opening table of findings."""
    contrasts = [block for block in all_blocks(results, only_main=True) if block[1][0].comparison]
    contrast_table = findings_table(results, contrasts, "contrasts", brief=False)
    found = [
        Section(f"What does {compared(results)} change?", [contrast_table], _contrast_figures(results)),
        Section("How do the gaps change with the size?", [], _trend_figures(results)),
        Section("At which value is each model taken?", [search_table(results)], _search_figures(results)),
    ]
    if ranked := list(rankings(results)):
        note = f"The rank goes by the mean alone. Losses are in nats a token. {results.settings.margin.in_words()}"
        caption = "Each model's score with its 95% interval, and its verdict against the baseline."
        figure = ReportFigure("ranking", caption, ranked_figure(ranked))
        found.insert(0, Section("Which model is best?", [ranked_table("ranking", ranked, [note])], [figure]))
    for analysis, findings in results.findings:
        verdicts = findings_table(results, list(blocks(findings)), f"{findings.name}_findings", brief=False)
        found.append(Section(findings.title, [verdicts, *analysis.tables(findings)], analysis.figures(findings)))

    gaps = results.rows.query("model != '' and control != '' and baseline == '' and is_titled and stands_alone")
    gap_table = listing("gaps", "All gaps", gaps.replace({"axis": {"paragraph": ""}}).itertuples())
    by_step = _main_rows_by_step(results)
    step_tables = [
        listing(f"steps_{name}", "At each checkpoint", rows.itertuples()) for name, rows in by_step.groupby("analysis")
    ]
    found += [
        Section("How large is each effect?", [gap_table], _effect_figures(results)),
        Section("What happens during training?", step_tables, _step_figures(results, by_step)),
        Section("What did the paper find?", [_published_table(results)]),
        Section("What could not be measured?", [not_applicable(results)]),
    ]
    return [
        section._replace(tables=[table for table in section.tables if table.rows], figures=list(section.figures))
        for section in found
    ]


def _curves(rows: pd.DataFrame, palette: Palette, is_logarithmic: bool = False) -> Figure:
    """Draw `value` against `x` in a panel for each corpus and title. `x_label` says what x is."""
    labels = {row.title: (row.x_label, with_aside(row.title, row.unit)) for row in rows.itertuples()}
    figure, axes = curves_by_corpus(rows.assign(quantity=rows["title"]), palette, labels)
    for ax in axes.values():
        if not has_points(ax):
            ax.remove()
        elif is_logarithmic:
            set_logarithmic(ax, "x")
    return figure


def _forest(results: Results, rows: list[TableLine]) -> Figure:
    """Draw a point and an interval for each result, in a panel for each quantity."""
    effects = partition(rows, lambda row: (row.analysis, row.quantity, row.x_title))
    labels = [[wrap(subject(results, row), 48) for row in effect] for effect in effects]
    heights = [0.3 + len(texts) * (0.08 + 0.15 * most_lines(texts)) for texts in labels]
    figure = Figure((7.5, sum(heights) + 0.55 * len(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(effects), height_ratios=heights, squeeze=False)[:, 0]
    for ax, effect, texts in zip(axes, effects, labels, strict=True):
        for y, row in enumerate(effect):
            style = results.palette[row.model]
            ax.plot([row.ci_low, row.ci_high], [y, y], color=style["color"])
            ax.plot(row.value, y, **style, markersize=5)
        ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
        ax.set_yticks(range(len(texts)), texts)
        ax.set_ylim(len(texts) - 0.4, -0.6)
        ax.set_title(with_aside(row.title[0].upper() + row.title[1:], row.unit), loc="left")
    return figure


# Which model is best


def rankings(results: Results) -> Iterator[Ranking]:
    """Rank the models by each score, under `compare=` or if several models have one control, as encodings have RoPE."""
    ending = "_contrast" if compared(results) else "_gap"
    pooled = results.rows.query("run == '' and stands_alone")
    judged = pooled[pooled["quantity"].isin([name + ending for name in BETTER]) & (pooled["verdict"] != "")]
    judged = judged[judged["control"].isin(judged["control"].mode()[:1])]
    has_own_figure = results.settings.trend or results.findings[0][1].name == "benchmark"
    if has_own_figure or judged["model"].nunique() < 2:
        return
    scores = {(row.corpus, row.model, row.quantity, row.x_title): row for row in pooled.itertuples()}
    for differences in partition(judged.itertuples(), lambda row: (row.corpus, row.quantity, row.x_title)):
        first = differences[0]
        quantity = first.quantity.removesuffix(ending)
        rivals: dict[str, dict[str, TableLine]] = {first.control: {}} | {
            row.model: {first.control: row} for row in differences
        }
        standings = [
            Standing(model, scores.get((first.corpus, model, quantity, first.x_title)), rivals[model])
            for model in rivals
        ]
        title = first.title.partition(" in ")[2].capitalize() + f" on {first.corpus}"
        yield Ranking(title, first.control, BETTER[quantity] == "above", standings, "loss" in quantity)


# compare=


def compared(results: Results) -> str:
    return ", ".join(results.settings.compared)


def _judged_contrasts(results: Results) -> list[TableLine]:
    return [row for _, findings in results.findings for _, rows in findings.asked for row in rows if row.comparison]


def contrast_numbers(results: Results) -> pd.DataFrame:
    """Give the rows of contrasts.csv."""
    keys = "variant baseline baseline_value value ci_low ci_high n_seeds verdict note n_documents p_value p_holm unit x"
    records = []
    for row in _judged_contrasts(results):
        comparison = row.comparison
        model = joined(" less ", comparison.model if comparison.is_one_model else row.model, comparison.control)
        names = {"corpus": comparison.corpus, "quantity": row.quantity, "model": model}
        records.append(names | {key: getattr(row, key) for key in keys.split()})
    return pd.DataFrame(records)


def _contrast_figures(results: Results) -> Iterator[ReportFigure]:
    if rows := [row for row in _judged_contrasts(results) if row.status == "ok"]:
        caption = f"What {compared(results)} changes. Each line is a 95% interval, before the correction of its p."
        yield ReportFigure("contrasts", caption, _forest(results, rows))


# trend=


def _trend_figures(results: Results) -> Iterator[ReportFigure]:
    """Draw each gap whose slope is judged against the size, and each arm's score against its FLOPs."""
    if not results.study.series:
        return
    flops = results.everything.query("quantity == 'flops'").set_index(["corpus", "model"])["value"]
    points = set()  # whom some rows are about, and their place in the figure
    for about, sizes, measure, _ in results.study.series:
        place = about.model.corpus
        curve = f"{about.model.label} less {about.control.label}"
        for pair, size in sizes.items():
            points.add((*pair.model.key, pair.control.label, place, curve, size, measure))
            for arm, whole in ((pair.model, about.model), (pair.control, about.control)):
                points.add((*arm.key, "", place, whole.label, flops[arm.key], "FLOPs of training"))
    places = pd.DataFrame(points, columns=["corpus", "model", "control", "place", "curve", "size", "x_label"])

    # A loss per token does not compare between tokenizers.
    loss = "bits_per_byte" if any(series.spans_texts for series in results.study.series) else "loss"
    slopes = results.rows.query("verdict != ''")["quantity"].str.extract("(.*)_slope")[0]
    rows = results.rows[results.rows["quantity"].isin([*slopes, loss, "mean_accuracy"])]
    rows = rows.query("run == '' and x.isna()").merge(places).sort_values(["size", "curve"])
    if len(rows):
        rows = rows.assign(corpus=rows["place"], model=rows["curve"], x=rows["size"])
        caption = (
            "Each gap against the size, and each model's score against the FLOPs of its training, where a vertical "
            "line compares the models at equal compute. Bands are 95% intervals."
        )
        yield ReportFigure("trend", caption, _curves(rows, Palette({}, rows["model"]), is_logarithmic=True))


# tune=


def search_table(results: Results) -> Table:
    """List each model's validation loss at each value that was tried."""
    rows: list[list[str] | str] = []
    for search in results.study.searches:
        seeds = search.seeds and f"searched on {_seeds(search.seeds)}"
        rows.append(joined(", ", f"{search.model} on {search.corpus}", seeds))
        for candidate in search.candidates:
            loss = search.loss(candidate)
            shown = search.status(candidate)
            if shown == "ok":
                shown = f"{loss:.4g}" if loss < 0.1 else f"{loss:.4f}"
            rows.append([candidate.name, shown, ", ".join(_search_remarks(search, candidate))])
    notes = [
        "The loss is in nats a token, as validated in training, and is the mean over the seeds of the search.",
        "Those seeds are not measured if the best value has two or more others, since it won partly by their luck.",
    ]
    return Table("search", "The search", ["value", "validation loss", "result"], rows, notes)


def _search_remarks(search: Search, candidate: Candidate) -> Iterator[str]:
    if candidate in search.lowest:
        yield "tied" if len(search.lowest) > 1 else "best"
    if candidate is search.best:
        if search.edges:
            yield "at the edge of the grid"
        yield f"measured on {_seeds(search.measured_seeds)}"
    elif further := sorted(candidate.losses.keys() - {*search.seeds, *candidate.diverged}):
        yield f"{_seeds(further)} not used"
    if candidate.diverged:
        yield f"{_seeds(candidate.diverged)} diverged"
    if candidate.unfinished:
        yield f"{_seeds(candidate.unfinished)} unfinished"


def _seeds(seeds: list[int]) -> str:
    return f"{'seeds' if len(seeds) > 1 else 'seed'} {','.join(map(str, seeds))}"


def _search_figures(results: Results) -> Iterator[ReportFigure]:
    """Draw the validation loss against the searched setting, if that is one number."""
    rows = results.everything.query("analysis == 'tune' and quantity == 'validation_loss'")
    if rows.empty or rows["x"].isna().any():
        return
    rows = rows.assign(title="validation loss", x_label=rows["variant"].iloc[0].partition("=")[0], signed=False)
    figure = _curves(rows, results.palette.with_others(rows["model"]), is_logarithmic=rows["x"].min() > 0)
    caption = "The search. Its table names the value at which each model is taken. A value that diverged has no point."
    yield ReportFigure("search", caption, figure)


# Training, and several checkpoints


def _main_rows_by_step(results: Results) -> pd.DataFrame:
    """Select each analysis's main quantities and their contrasts, if several checkpoints were measured."""
    rows = results.everything.query("run == '' and status == 'ok' and stands_alone == True").dropna(subset="step")
    parts = [
        rows[(rows["analysis"] == findings.name) & (rows["quantity"] == quantity + ending)].sort_values("step")
        for analysis, findings in results.findings
        for ending in ("", "_contrast")
        for quantity in analysis.main_quantities(findings.rows)
    ]
    return pd.concat(parts) if parts and len(rows.drop(results.rows.index, errors="ignore")) else rows[:0]


def _step_figures(results: Results, rows: pd.DataFrame) -> Iterator[ReportFigure]:
    if len(rows):
        names = [joined(" less ", row.model, row.control) for row in rows.itertuples()]
        rows = rows.assign(model=names, x=rows["step"].astype(float), x_label="step")
        figure = _curves(rows, results.palette.with_others(names))
        yield ReportFigure("steps", "The main quantities during training, with 95% intervals.", figure)
    groups = results.study.groups
    runs = [(*group.key, run.folder) for group in groups for run in group.subjects if isinstance(run, Run)]
    if curves := learning_curves(runs, results.palette):
        yield ReportFigure("training", "Loss during training, a line for each seed.", curves)


# The other sections


def _effect_figures(results: Results) -> Iterator[ReportFigure]:
    rows = [
        row
        for analysis, findings in results.findings
        for quantity in analysis.effects
        for row in findings.plotted(quantity).itertuples()
    ]
    if rows:
        caption = "Each effect with its own 95% interval, which is not corrected for their number."
        yield ReportFigure("effects", caption, _forest(results, rows))


def _published_table(results: Results) -> Table:
    """Set our wells beside the published ones."""
    firsts = {group.key: group.first for group in results.study.groups}
    rows = results.rows.query(
        "run == '' and analysis == 'well' and axis == 'paragraph' and quantity in ('u_star', 'gap')"
    )
    lines: list[list[Cell]] = []
    for row in rows.itertuples():
        run = firsts[row.corpus, row.model]
        corpus = run.corpus.info.settings.name
        control = row.control and firsts[row.corpus, row.control].description.model
        values = PUBLISHED.get((run.description.model, control, row.quantity))
        if values and corpus in _PUBLISHED_COLUMN:
            ours = f"scale={run.description.scale}"
            if corpus == "python_stdlib":
                ours += ", other files"
            lines.append([row.corpus, row.model, row.title, values[_PUBLISHED_COLUMN[corpus]], ours, row])
    note = (
        "The paper is Shuyang Xiang's Paragraph Boundaries Are Not White Space, arXiv 2609.23551. "
        "Its size is that of scale=paper, and its intervals resample documents only."
    )
    header = ["corpus", "model", "quantity", "published", "measured at", "ours"]
    return tabulate("published", "Beside the published figures", header, lines, note)


def not_applicable(results: Results) -> Table:
    """List the models that an analysis could not measure, with a line for each reason."""
    models: dict[str, list[str]] = {}
    for row in results.rows.query("status == 'not_applicable' and run == ''").itertuples():
        reason = [str(flag) for flag in row.flags if not flag.is_caveat][-1]
        name = row.comparison.label if row.comparison else joined(" less ", row.model, row.control)
        models.setdefault(reason, []).append(name)
    rows = [["; ".join(dict.fromkeys(names)), sentence(reason)] for reason, names in models.items()]
    return Table("not_applicable", "Not applicable", ["model", "why"], [*rows])
