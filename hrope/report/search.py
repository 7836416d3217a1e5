"""What the report shows of `tune=`: each model's validation loss at each value, as a table and a figure."""

from collections.abc import Iterator
from typing import Any

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import ReportFigure, panels
from hrope.evaluation.tables import Table
from hrope.evaluation.tuning import Search, Trial


def table(results: Results) -> Table:
    rows: list[list[str] | str] = []
    for search in results.study.searches:
        rows.append(f"{search.model} on {search.corpus}" + f", searched on {_seeds(search.seeds)}" * bool(search.seeds))
        for trial in search.trials:
            loss = f"{search.loss(trial):.4g}" if search.loss(trial) < 0.1 else f"{search.loss(trial):.4f}"
            status = search.status(trial)
            rows.append([trial.name, loss if status == "ok" else status, ", ".join(_remarks(search, trial))])
    notes = [
        "The loss is in nats a token, as validated in training, and is the mean over the seeds of the search.",
        "Those seeds are not measured if the best value has two or more others, since it won partly by their luck.",
    ]
    return Table("search", "The search", ["value", "validation loss", "result"], rows, notes)


def _remarks(search: Search, trial: Trial) -> Iterator[str]:
    if trial in search.lowest:
        yield "tied" if len(search.lowest) > 1 else "best"
    if trial is search.best:
        yield from ["at the edge of the grid"] * bool(search.edges)
        yield f"measured on {_seeds(search.measured_seeds)}"
    elif further := sorted(trial.losses.keys() - {*search.seeds, *trial.diverged}):
        yield f"{_seeds(further)} not used"
    for state, seeds in (("diverged", trial.diverged), ("unfinished", trial.unfinished)):
        yield from [f"{_seeds(seeds)} {state}"] * bool(seeds)


def _seeds(seeds: list[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {','.join(map(str, seeds))}"


def figures(results: Results) -> Iterator[ReportFigure]:
    """Only a search over one number has a figure."""
    rows = results.search
    if rows.empty or rows["x"].isna().any():
        return
    palette, corpora = results.palette.with_others(rows["model"]), list(rows["corpus"].unique())
    figure, axes = panels(corpora)
    for ax, corpus in zip(axes, corpora, strict=True):
        own = rows[rows["corpus"] == corpus]
        for (model, quantity), curve in own.groupby(["model", "quantity"], sort=False):
            ring: dict[str, Any] = {"markersize": 10, "fillstyle": "none"} if quantity != "validation_loss" else {}
            ax.plot(curve["x"], curve["value"], **palette[str(model)] | ring)
        grid = sorted(set(own["x"]))
        ax.set_xscale("log" if 0 < 4 * grid[0] <= grid[-1] else "linear")
        ax.set_xticks(grid, [f"{x:g}" for x in grid])
        ax.set_xticks([], minor=True)
        ax.set(xlabel=rows["variant"].iloc[0].partition("=")[0], ylabel="validation loss, nats a token")
    palette.legend(figure, rows["model"])
    caption = "The search. A ring marks the value at which each model is taken, and a value that diverged has no point."
    yield ReportFigure("search", caption, figure)
