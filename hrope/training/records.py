"""The files that a run keeps up to date as it trains: its weights and its manifest."""

from contextlib import suppress
from pathlib import Path

from torch import nn

from data_modules.base import HropeError
from hrope.runs.identity import weights_file
from hrope.runs.manifest import Manifest
from hrope.runs.weights import save_weights
from hrope.training.checkpoint import Row
from hrope.training.plan import Outcome


class RunFiles:
    """Only the first process of a job has these."""

    def __init__(self, folder: Path, manifest: Manifest, model: nn.Module) -> None:
        self.folder, self.manifest, self.model = folder, manifest, model

    def save_weights(self, name: str | int, step: int) -> None:
        save_weights(self.model, weights_file(self.folder, name), step)

    def keep_if_best(self, row: Row, earlier: list[Row]) -> None:
        if all(row["val_loss"] < other["val_loss"] for other in earlier if "val_loss" in other):
            self.save_weights("best", int(row["step"]))

    def publish(self, step: int, rows: list[Row], finished: bool) -> None:
        """Bring the last weights and the manifest up to a saved checkpoint. The manifest goes last."""
        self.save_weights("last", step)
        manifest = self.manifest
        manifest.step = step
        if validations := [row for row in rows if "val_loss" in row]:
            best = min(validations, key=lambda row: row["val_loss"])
            manifest.best_step, manifest.best_validation_loss = int(best["step"]), best["val_loss"]
            manifest.last_validation_loss = validations[-1]["val_loss"]
        if finished:
            manifest.status = "finished"
        manifest.write(self.folder)

    def note_end(self, outcome: Outcome) -> None:
        """Say in the manifest why a run stopped short."""
        if outcome.status in ("interrupted", "failed") and self.manifest.status != "finished":
            self.manifest.status = outcome.status
            self.manifest.error = outcome.detail if outcome.status == "failed" else None
            with suppress(HropeError):  # on a full disk the first error is the one to report
                self.manifest.write(self.folder)
