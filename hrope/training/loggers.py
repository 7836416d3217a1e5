"""Where a job's metrics go: always to metrics.csv and the terminal, and to wandb if that is chosen."""

import csv
import io
import logging
import time
from bisect import bisect_left
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, WandbLogger
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import Tensor

from hrope.core.errors import log
from hrope.core.files import atomic_write, writing
from hrope.runs.tracking import Tracker

MetricsRow = dict[str, float]  # one line of metrics.csv

_SECONDS_BETWEEN_LINES = 30
COLUMNS = (
    "step",
    "tokens",
    "train_loss",
    "learning_rate",
    "grad_norm",
    "tokens_per_second",
    "mfu",
    "val_loss",
    "val_perplexity",
    "val_bits_per_byte",
    "well_u_min",
    "well_depth_within",
    "well_depth_true",
)


def _with_step(metrics: Mapping[str, Any], step: int | None) -> dict[str, Any]:
    """Our rows name their step. Callbacks give Lightning's step, which counts from 0 where ours counts from 1."""
    return {"step": (step or 0) + 1, **metrics}


class MetricsFile(Logger):
    """metrics.csv, with one row for each step at which anything was logged.

    Lightning's CSVLogger starts its file anew. Here `rows` come from the checkpoint, so a resumed run keeps
    its past and drops the rows that it will compute again. Without a `path`, nothing is written.
    """

    name = "metrics"
    version = 0

    def __init__(self, path: Path | None, rows: list[MetricsRow]) -> None:
        self.path = path
        self.rows = rows  # in the order of their steps
        self._columns = dict.fromkeys(COLUMNS)
        self._written = 0  # the number of rows in the file; 0 if the file must be written anew

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """run.json has the settings."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {}
        for key, value in _with_step(metrics, step).items():
            number = value.item() if isinstance(value, Tensor) else value
            if isinstance(number, Real) and key != "epoch":  # Lightning adds the epoch, and a run has only one
                row[key] = number if isinstance(number, int) else float(number)
        at = bisect_left(self.rows, row["step"], key=lambda other: other["step"])
        if at < self._written or row.keys() - self._columns:
            self._written = 0
        if at < len(self.rows) and self.rows[at]["step"] == row["step"]:
            self.rows[at] |= row
        else:
            self.rows.insert(at, row)

    def save(self) -> None:
        """Append the new rows, or write the file anew if a written row or the header has changed."""
        if self.path is None:
            return
        rows = self.rows[self._written :]
        self._columns |= dict.fromkeys(key for row in rows for key in row)
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        if not self._written:
            writer.writeheader()
        writer.writerows(rows)
        with writing(self.path), self.path.open("ab") if self._written else atomic_write(self.path) as file:
            file.write(text.getvalue().encode())
        self._written += len(rows)


class TrackerLogger(WandbLogger):
    """Lightning's WandbLogger on the run of a `Tracker`, so that a failure of wandb cannot end the training."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(experiment=tracker.run, project=tracker.run.project, save_dir=tracker.folder)
        self._tracker = tracker

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._tracker.log(_with_step(metrics, step))


class ProgressDisplay(Progress):
    """Shows a job's progress while it is entered: as a bar on a terminal, or else as a line now and then."""

    def __init__(self, first_step: int, steps: int, enabled: bool) -> None:
        console = Console(stderr=True)
        console.quiet = not (enabled and console.is_terminal)
        columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        super().__init__(*columns, console=console, disable=console.quiet)
        self._task = self.add_task("starting", total=steps, completed=first_step)
        self._steps = steps
        self._latest: MetricsRow = {}
        self._next_line = 0.0

    def show(self, step: int, row: MetricsRow) -> None:
        """`row` is empty at a step that logs nothing."""
        self.update(self._task, completed=step)
        if not row:
            return
        self._latest |= row
        names = {"train_loss": "loss", "val_loss": "val", "val_accuracy": "accuracy"}
        values = [f"{name} {self._latest[key]:.3f}" for key, name in names.items() if key in self._latest]
        speed = row["tokens_per_second"]
        left = timedelta(seconds=round((self._steps - step) * row["tokens"] / step / speed))
        text = "  ".join([*values, f"{speed:,.0f} tokens/s", f"{left} left"])
        self.update(self._task, description=text)

        level = logging.DEBUG  # a sweep draws its bars from these records
        if self.disable and (time.monotonic() >= self._next_line or step == self._steps):
            level = logging.INFO
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        log.log(level, f"step {step}/{self._steps}  {text}", extra={"steps": (step, self._steps)})
