"""A ready wandb dashboard for training and evaluation."""

from typing import Any

SECTIONS = {
    "Loss": ("train_loss", "val_loss", "val_perplexity", "val_bits_per_byte"),
    "Task": ("val_accuracy", "val_exact_match"),
    "Well": ("well_depth_within", "well_depth_true", "well_u_min"),
    "Optimiser": ("learning_rate", "grad_norm"),
    "Speed": ("tokens_per_second", "mfu"),
}


def build_workspace(entity: str, project: str) -> Any:
    """Lay out the training curves, with a band over each group's seeds, then the evaluations' tables and figures."""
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
