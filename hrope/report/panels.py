"""wandb: an evaluation as a run of its own, and a ready dashboard."""

from pathlib import Path
from typing import Any

from hrope.analyses.evaluate import Results
from hrope.runs.tracking import Tracker

SECTIONS = {
    "Loss": ("train_loss", "val_loss", "val_perplexity", "val_bits_per_byte"),
    "Well": ("well_u_min",),
    "Optimiser": ("learning_rate", "grad_norm"),
    "Speed": ("tokens_per_second", "mfu"),
}


def log_evaluation(results: Results, out: Path, figures: dict[str, Path]) -> None:
    def contents() -> dict[str, Any]:
        import wandb

        cells = results.table.astype(object).where(results.table.notna(), None)
        table = wandb.Table(columns=list(cells), data=cells.to_numpy().tolist())
        return {"results": table} | {f"figures/{name}": wandb.Image(str(path)) for name, path in figures.items()}

    config = results.settings.model_dump(mode="json")
    tracker = Tracker(
        results.settings.logger, out, name=f"evaluate-{out.name}", group="evaluate", job_type="evaluate", config=config
    )
    tracker.log(contents)
    tracker.finish(0)


def build_workspace(entity: str, project: str) -> Any:
    """Training curves with one band over the seeds of each group, then the evaluations' tables and figures."""
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

    def band(metric: str) -> Any:
        return reports.LinePlot(title=metric, x="step", y=[metric], groupby_aggfunc="mean", groupby_rangefunc="minmax")

    sections = [
        workspaces.Section(name=name, panels=[band(m) for m in metrics], is_open=True)
        for name, metrics in SECTIONS.items()
    ]
    evaluation = [
        *(reports.MediaBrowser(media_keys=[f"figures/{name}"]) for name in ("well", "dose", "effects")),
        reports.WeavePanelSummaryTable(table_name="results"),
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="hrope",
        sections=[*sections, workspaces.Section(name="Evaluation", panels=evaluation, is_open=True)],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
    )
