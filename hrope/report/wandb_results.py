"""Send an evaluation's results to wandb."""

from pathlib import Path
from typing import Any

from hrope.evaluation.engine import Results
from hrope.runs.run import Run
from hrope.runs.tracking import Tracker, wandb_description


def log_evaluation(results: Results, out: Path, figures: dict[str, Path]) -> None:
    """A wandb run with the numbers of each evaluated run, then one with the figures and the whole table."""

    def figures_and_table() -> dict[str, Any]:
        import wandb

        cells = results.table.astype(object).where(lambda values: values.notna(), None)
        images = {f"figures/{name}": wandb.Image(str(path)) for name, path in figures.items()}
        return images | {"results": wandb.Table(columns=list(cells), data=cells.to_numpy().tolist())}

    config, tracker = results.settings.model_dump(mode="json"), Tracker(results.settings.logger, out)
    for run in results.runs:  # beside its config, any result can be plotted against any setting
        description = wandb_description(run.manifest, run.folder, job_type="results")
        description["config"]["evaluated"] = config | {"step": run.step, "corpus": run.corpus.info.settings.name}
        tracker.start(**description)
        tracker.log(_headline_results(results, run))
    tracker.start(name=f"evaluate-{out.name}", group="evaluate", job_type="evaluate", config=config)
    tracker.log(figures_and_table)
    tracker.finish(0)


def _headline_results(results: Results, run: Run) -> dict[str, Any]:
    """A run's own results that are one number each, under names such as well/u_star or task/accuracy/2."""
    table = results.rows
    rows = table[(table["run"] == run.name) & table["value"].notna() & table["stands_alone"] & table["layer"].isna()]
    rows = rows.drop_duplicates(["analysis", "quantity", "x"], keep=False)  # geometry has some for each axis
    named = {f"{r.analysis}/{r.quantity}" + f"/{r.x:g}" * bool(r.at): r.value for r in rows.itertuples()}
    return {"step": run.step} | named
