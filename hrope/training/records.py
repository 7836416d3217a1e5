"""What a run writes to its folder as it trains."""

import csv
import io
from pathlib import Path

from torch import nn

from data_modules.disk import atomic_write, write_error
from hrope.runs.identity import weights_file
from hrope.runs.manifest import METRICS_FILE, RESUME_FILE, Manifest
from hrope.runs.weights import save_weights
from hrope.training.checkpoint import Checkpoint, Row, write_checkpoint

_COLUMNS = (
    *("step", "tokens", "train_loss", "learning_rate", "grad_norm", "tokens_per_second", "mfu"),
    *("val_loss", "val_perplexity", "val_bits_per_byte", "well_u_min"),
)


class Records:
    """`rows` travel in the checkpoint, so a resume drops the rows that it will compute again."""

    def __init__(self, folder: Path, manifest: Manifest, rows: list[Row]) -> None:
        self.folder, self.manifest, self.rows = folder, manifest, rows
        self._columns = list(_COLUMNS)
        self._rewrite_metrics()

    def add(self, row: Row, model: nn.Module) -> None:
        if "val_loss" in row and all(row["val_loss"] < r["val_loss"] for r in self._validations()):
            self.save_weights(model, "best", int(row["step"]))
        self.rows.append(row)
        if row.keys() - self._columns:
            self._rewrite_metrics()
            return
        try:
            with (self.folder / METRICS_FILE).open("a", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        except OSError as error:
            raise write_error(self.folder / METRICS_FILE, error) from error

    def save_weights(self, model: nn.Module, name: str | int, step: int) -> None:
        save_weights(model, weights_file(self.folder, name), step)

    def save(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        write_checkpoint(self.folder / RESUME_FILE, checkpoint)
        self.publish(model, checkpoint["step"])

    def publish(self, model: nn.Module, step: int) -> None:
        """Bring the last weights and the manifest up to a saved checkpoint. The manifest goes last."""
        self.save_weights(model, "last", step)
        self.manifest.step = step
        if validations := self._validations():
            best = min(validations, key=lambda row: row["val_loss"])
            self.manifest.best_step, self.manifest.best_validation_loss = int(best["step"]), best["val_loss"]
            self.manifest.last_validation_loss = validations[-1]["val_loss"]
        if step == self.manifest.config.steps:
            self.manifest.status = "finished"
        self.manifest.write(self.folder)

    def _validations(self) -> list[Row]:
        return [row for row in self.rows if "val_loss" in row]

    def _rewrite_metrics(self) -> None:
        self._columns = list(dict.fromkeys([*_COLUMNS, *(key for row in self.rows for key in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(self.rows)
        with atomic_write(self.folder / METRICS_FILE) as file:
            file.write(text.getvalue().encode())
