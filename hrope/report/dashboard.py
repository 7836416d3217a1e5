"""What an evaluation logs to wandb, and the dashboard that shows it beside the training curves."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from hrope.evaluation.engine import Results
from hrope.evaluation.tables import TableLine, estimate, joined, p_value
from hrope.report.findings import all_blocks, subject
from hrope.runs.tracking import Tracker, wandb_description

MAIN_FIGURES = "ranking", "benchmark", "trend", "contrasts", "within"  # those that answer a study's question
_SCALARS = "value", "ci_low", "ci_high", "p_value", "p_holm", "verdict"
# For each native chart: the name of its preset in wandb, its title, and its fields, which its table's columns fill.
_CHARTS = {
    "charts/gaps": ("wandb/bar/v0", "Gaps, with 95% intervals and verdicts", {"label": "gap", "value": "value"}),
    "charts/well": ("wandb/line/v0", "The well W(k), in log attention", {"x": "k", "y": "W", "stroke": "model"}),
}
_SECTIONS = {"train": "Loss", "val": "Loss", "well": "Well"}  # of a training curve, by the first word of its key


def log_evaluation(results: Results, out: Path, images: list[Path]) -> None:
    """Log a wandb run with the numbers of each evaluated run, then one with the findings of the whole study."""
    config = results.settings.model_dump(mode="json")
    tracker = Tracker(results.settings.logger, out)

    # A run's results stand beside its config, so that any result can be plotted against any setting.
    scalars = results.rows.query("value.notna() and stands_alone and layer.isna()")
    scalars = scalars.drop_duplicates(["run", "analysis", "quantity", "x"], keep=False)  # geometry's go by axis
    for run in results.runs:
        description = wandb_description(run.manifest, run.folder, job_type="results")
        description["config"]["evaluated"] = config | {"step": run.step, "corpus": run.corpus.info.settings.name}
        rows = scalars[scalars["run"] == run.name].itertuples()
        tracker.start(**description)
        tracker.log({"step": run.step} | {_key(row): row.value for row in rows})

    tracker.start(name=f"evaluate-{out.name}", group="evaluate", job_type="evaluate", config=config)
    tracker.log(lambda: _scalars(results) | _tables_and_charts(results, images))
    tracker.finish(0)


def _key(row: TableLine) -> str:
    """The name of a result, such as well/u_star or task/accuracy/2."""
    return joined("/", row.analysis, row.quantity, row.x_title and f"{row.x:g}")


def _scalars(results: Results) -> dict[str, Any]:
    """The cells of results.csv for every gap, and for every other result that has a verdict."""
    scalars = {}
    for row in results.rows.query("stands_alone and (control != '' or verdict != '')").itertuples():
        name = joined("/", _key(row), row.corpus, joined(" less ", row.model, row.control))
        for column in _SCALARS:
            cell = getattr(row, column)
            if pd.notna(cell) and cell != "":
                scalars[f"{name}/{column}"] = cell
    return scalars


def _tables_and_charts(results: Results, images: list[Path]) -> dict[str, Any]:
    import wandb

    cells = results.table.astype(object).where(pd.notna, None)
    logged = {f"figures/{path.stem}": wandb.Image(str(path)) for path in images}
    logged["results"] = wandb.Table(list(cells), cells.to_numpy().tolist())
    findings = []
    gaps = []
    for question, rows in all_blocks(results, only_main=True):
        for row in rows:
            name = joined(": ", subject(results, row), row.title)
            if row.question == question:
                findings.append([question, name, row.verdict, estimate(row), row.unit, p_value(row.p_holm), row.note])
            if row.control and row.status == "ok":
                gaps.append([f"{name}, {estimate(row)}: {row.verdict}", row.value])
    if findings:
        logged["findings"] = wandb.Table(["question", "result", "verdict", "estimate", "unit", "p", "note"], findings)
    curves = results.rows.query("run == '' and quantity == 'u_within' and status == 'ok'").itertuples()
    well = [[row.x, row.value, f"{row.model} on {row.corpus}"] for row in curves]
    for (key, (preset, title, fields)), data in zip(_CHARTS.items(), (gaps, well), strict=True):
        if data:
            logged[key] = wandb.plot_table(preset, wandb.Table(list(fields.values()), data), fields, {"title": title})
    return logged


def logged_keys(entity: str, project: str) -> dict[str, str]:
    """Ask wandb for the keys that a project's runs have logged, each with the job type of its run."""
    import wandb

    runs = wandb.Api().runs(f"{entity}/{project}", lazy=False)
    return {key: run.job_type for run in runs for key in run.summary_metrics}


def build_workspace(entity: str, project: str, logged: dict[str, str]) -> Any:
    """Lay out the findings, then the training curves with a band over each group's seeds, then the other results."""
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

    panels: dict[str, list[Any]] = {name: [] for name in ("Findings", "Loss", "Well", "Other curves", "In detail")}
    for key in sorted(logged, key=lambda key: (key != "findings", key)):
        chart = _CHARTS.get(key.removesuffix("_table"))
        is_main = chart or key.removeprefix("figures/") in ("findings", *MAIN_FIGURES)
        section = panels["Findings" if is_main else "In detail"]
        if chart:
            preset, title, fields = chart
            section.append(
                reports.CustomChart(
                    query={"summaryTable": {"tableKey": key}},
                    chart_name=preset,
                    chart_fields=fields,
                    chart_strings={"title": title},
                )
            )
        elif key in ("findings", "results"):
            section.append(reports.WeavePanelSummaryTable(table_name=key))
        elif key.startswith("figures/"):
            section.append(reports.MediaBrowser(media_keys=[key]))
        elif logged[key] not in ("evaluate", "results") and not re.fullmatch("_.*|step|tokens|epoch", key):
            curve = reports.LinePlot(title=key, x="step", y=[key], groupby_aggfunc="mean", groupby_rangefunc="minmax")
            panels[_SECTIONS.get(key.partition("_")[0], "Other curves")].append(curve)
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="hrope",
        sections=[workspaces.Section(name=name, panels=own, is_open=True) for name, own in panels.items() if own],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
    )
