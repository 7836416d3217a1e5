"""Where a job's metrics go: always to metrics.csv, and to wandb or TensorBoard if it is chosen."""

import csv
import io
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from torch import Tensor

from hrope.core.errors import HropeError
from hrope.core.files import atomic_write, write_error
from hrope.runs.tracking import Tracker
from hrope.training.checkpoint import MetricsRow

_COLUMNS = (
    *("step", "tokens", "train_loss", "learning_rate", "grad_norm", "tokens_per_second", "mfu"),
    *("val_loss", "val_perplexity", "val_bits_per_byte", "well_u_min", "well_depth_within", "well_depth_true"),
)


def _with_step(metrics: Mapping[str, Any], step: int | None) -> dict[str, Any]:
    """Our rows name their step. Callbacks give Lightning's, which counts updates from 0 where we count from 1."""
    return {"step": (step or 0) + 1, **metrics}


class MetricsFile(Logger):
    """metrics.csv, with one row for each step at which anything was logged.

    Lightning's CSVLogger starts its file anew. Here `rows` come from the checkpoint, so a resumed run keeps
    its past and drops the rows that it will compute again. Without a `path` nothing is written.
    """

    name, version = "metrics", 0

    def __init__(self, path: Path | None, rows: list[MetricsRow]) -> None:
        super().__init__()
        self.path, self._rows = path, {int(row["step"]): row for row in rows}
        self._columns: list[str] = []
        self._written_step = 0
        self._changed: dict[int, MetricsRow] = {}

    @property
    def rows(self) -> list[MetricsRow]:
        return [self._rows[step] for step in sorted(self._rows)]

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """run.json has them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        plain = {key: value.item() if isinstance(value, Tensor) else value for key, value in metrics.items()}
        numbers = {k: v if isinstance(v, int) else float(v) for k, v in plain.items() if isinstance(v, Real)}
        numbers.pop("epoch", None)  # Lightning adds it, and a run has only one
        row = _with_step(numbers, step)
        self._changed[row["step"]] = self._rows[row["step"]] = self._rows.get(row["step"], {}) | row

    def save(self) -> None:
        """Append the new rows, or write the file anew if a written row or the header has changed."""
        changed, self._changed = self._changed, {}
        if self.path is None or (self._columns and not changed):
            return
        fits = all(step > self._written_step and row.keys() <= {*self._columns} for step, row in changed.items())
        if self._columns and fits:
            try:
                with self.path.open("a", newline="", encoding="utf-8") as file:
                    csv.DictWriter(file, self._columns).writerows(changed[step] for step in sorted(changed))
            except OSError as error:
                raise write_error(self.path, error) from error
        else:
            self._columns = list(dict.fromkeys([*_COLUMNS, *(key for row in self.rows for key in row)]))
            text = io.StringIO()
            writer = csv.DictWriter(text, self._columns)
            writer.writeheader()
            writer.writerows(self.rows)
            with atomic_write(self.path) as whole:
                whole.write(text.getvalue().encode())
        self._written_step = max(self._rows, default=0)


class TrackerLogger(WandbLogger):
    """Lightning's WandbLogger on the run of a `Tracker`, so that a failure of wandb cannot end the training."""

    def __init__(self, tracker: Tracker) -> None:
        run = tracker.run
        super().__init__(experiment=run, name=run.name, id=run.id, project=run.project, save_dir=tracker.folder)
        self._tracker = tracker

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._tracker.log(_with_step(metrics, step))


def check_tensorboard() -> None:
    try:
        TensorBoardLogger("")
    except ModuleNotFoundError:
        raise HropeError("logger=tensorboard needs TensorBoard. Install hrope with its `tensorboard` extra.") from None


def tensorboard_logger(folder: Path, first_step: int) -> Logger:
    """`purge_step` makes TensorBoard drop what a killed job had logged after its last checkpoint."""
    return TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False, purge_step=first_step + 1)
