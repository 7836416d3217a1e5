"""The folded sections of a report: one for each analysis, and those that draw on all analyses."""

from collections.abc import Iterable, Iterator
from itertools import chain, product
from typing import NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC, ReportFigure, draw_curves, most_lines, panels, wrap
from hrope.evaluation.tables import Cell, Table, TableLine, joined, listing, sentence, tabulate, with_aside
from hrope.evaluation.tuning import Candidate, Search
from hrope.report.findings import all_blocks, blocks, findings_table, subject
from hrope.runs.differences import partition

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
    is_asked_for: bool = False  # by `compare=` or `tune=`; such a section leads the page


@matplotlib.rc_context(RC)
def sections(results: Results) -> list[Section]:
    """Make every table and figure of a report, apart from its opening table of findings."""
    contrasts = [block for block in all_blocks(results, only_main=True) if block[1][0].comparison]
    contrast_table = findings_table(results, contrasts, "contrasts", brief=False)
    found = [Section(f"What does {compared(results)} change?", [contrast_table], _contrast_figures(results), True)]
    for analysis, findings in results.findings:
        verdicts = findings_table(results, list(blocks(findings)), f"{findings.name}_findings", brief=False)
        found.append(Section(findings.title, [verdicts, *analysis.tables(findings)], analysis.figures(findings)))

    gaps = results.rows.query("model != '' and control != '' and baseline == '' and is_titled and stands_alone")
    gap_table = listing("gaps", "All gaps", gaps.replace({"axis": {"paragraph": ""}}).itertuples())
    by_step = _main_rows_by_step(results)
    training_figures = chain(_step_figures(results, by_step), _training_figures(results))
    found += [
        Section("At which value is each model taken?", [search_table(results)], _search_figures(results), True),
        Section("How large is each effect?", [gap_table], _effect_figures(results)),
        Section("What happens during training?", _step_tables(results, by_step), training_figures),
        Section("What did the paper find?", [_published_table(results)]),
        Section("What could not be measured?", [not_applicable(results)]),
    ]
    return [
        section._replace(tables=[table for table in section.tables if table.rows], figures=list(section.figures))
        for section in found
    ]


def draw(results: Results) -> list[ReportFigure]:
    return [figure for section in sections(results) for figure in section.figures]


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
    rows = results.search
    if rows.empty or rows["x"].isna().any():
        return
    palette = results.palette.with_others(rows["model"])
    figure, axes = panels(rows["corpus"].unique())
    for ax, (_, of_corpus) in zip(axes, rows.groupby("corpus", sort=False), strict=True):
        for (model, quantity), curve in of_corpus.groupby(["model", "quantity"], sort=False):
            (line,) = ax.plot(curve["x"], curve["value"], **palette[model])
            if quantity != "validation_loss":
                line.set(markersize=10, fillstyle="none")
        grid = sorted(set(of_corpus["x"]))
        ax.set_xscale("log" if 0 < 4 * grid[0] <= grid[-1] else "linear")
        ax.set_xticks(grid, [f"{x:g}" for x in grid])
        ax.set_xticks([], minor=True)
        ax.set(xlabel=rows["variant"].iloc[0].partition("=")[0], ylabel="validation loss, nats a token")
    palette.legend(figure, rows["model"])
    caption = "The search. A ring marks the value at which each model is taken, and a value that diverged has no point."
    yield ReportFigure("search", caption, figure)


# Training, and several checkpoints


def _main_rows_by_step(results: Results) -> pd.DataFrame:
    """Select each analysis's main quantities and their contrasts, if several checkpoints were measured."""
    rows = results.every_step.query("run == '' and status == 'ok' and stands_alone").dropna(subset="step")
    parts = [
        rows[(rows["analysis"] == findings.name) & (rows["quantity"] == quantity + ending)].sort_values("step")
        for analysis, findings in results.findings
        for ending in ("", "_contrast")
        for quantity in analysis.main_quantities(findings.rows)
    ]
    return pd.concat(parts) if parts and len(results.earlier) else rows[:0]


def _step_tables(results: Results, by_step: pd.DataFrame) -> Iterator[Table]:
    for analysis, of_analysis in by_step.groupby("analysis", sort=False):
        lines: list[list[Cell] | str] = []
        for (title, unit), rows in of_analysis.groupby(["title", "unit"], sort=False):
            lines.append(with_aside(f"The {title}", unit))
            for row in sorted(rows.itertuples(), key=lambda row: subject(results, row)):
                lines.append([subject(results, row), str(row.step), row])
        yield tabulate(f"steps_{analysis}", "At each checkpoint", ["of", "step", "estimate"], lines, units=False)


def _curve_name(results: Results, row: TableLine) -> str:
    if row.is_gap or (row.control and not row.comparison):
        return joined(" of ", "gap", subject(results, row))
    return subject(results, row) if row.comparison else row.model


def _step_figures(results: Results, rows: pd.DataFrame) -> Iterator[ReportFigure]:
    if rows.empty:
        return
    names = [_curve_name(results, row) for row in rows.itertuples()]
    palette = results.palette.with_others(names)
    cases = rows.assign(model=names, x=rows["step"].astype(float)).groupby(["corpus", "title", "unit"], sort=False)
    figure, axes = panels([f"{corpus}: {title}" for (corpus, title, _), _ in cases], size=(3.5, 2.6))
    for ax, ((_, _, unit), curves) in zip(axes, cases, strict=True):
        draw_curves(ax, curves, palette, baseline=0 if curves["signed"].all() else None)
        ax.set(xlabel="step", ylabel=unit)
    palette.legend(figure, names)
    yield ReportFigure("steps", "The main quantities during training, with 95% intervals.", figure)


def _training_figures(results: Results) -> Iterator[ReportFigure]:
    curves = results.training
    if curves.empty:
        return
    cases = list(product(curves["corpus"].unique(), ("train_loss", "val_loss")))
    figure, axes = panels([corpus for corpus, _ in cases], columns=2)
    for ax, (corpus, column) in zip(axes, cases, strict=True):
        for (model, _), run in curves[curves["corpus"] == corpus].dropna(subset=column).groupby(["model", "run"]):
            (line,) = ax.plot(run["step"], run[column], **results.palette[model], linewidth=1, alpha=0.8)
            if len(run) > 25:
                line.set_marker("")
        ax.set(xlabel="step", ylabel=f"{'training' if column == 'train_loss' else 'validation'} loss, nats a token")
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    results.palette.legend(figure, curves["model"])
    yield ReportFigure("training", "Loss during training, a line for each seed.", figure)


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
    note = "The paper's size is that of scale=paper, and its intervals resample documents only."
    header = ["corpus", "model", "quantity", "published", "measured at", "ours"]
    return tabulate("published", "Beside the published figures", header, lines, note)


def not_applicable(results: Results) -> Table:
    """List the models that an analysis could not measure, with a line for each reason."""
    models: dict[str, list[str]] = {}
    for row in results.rows.query("status == 'not_applicable' and run == ''").itertuples():
        reason = [str(flag) for flag in row.flags if not flag.is_caveat][-1]
        models.setdefault(reason, []).append(joined(" less ", row.model, row.control))
    rows = [[", ".join(dict.fromkeys(names)), sentence(reason)] for reason, names in models.items()]
    return Table("not_applicable", "Not applicable", ["model", "why"], [*rows])
