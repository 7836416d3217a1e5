"""The callback that measures the model at each validation, for the metrics and the dashboard."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from hrope.runs.run import Run
from hrope.training.checkpoint import MetricsRow


class Probe(pl.Callback):
    """Calls `measure` on rank zero with the run in `folder`, and hands its values to `record`.

    It does so during the validation, when the model is in eval mode and has any averaged weights swapped in.
    """

    def __init__(
        self, folder: Path, measure: Callable[[Run], MetricsRow], record: Callable[[MetricsRow], None]
    ) -> None:
        self.folder, self.measure, self.record = folder, measure, record

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and trainer.is_global_zero and not trainer.sanity_checking:
            run = Run(self.folder, device=str(pl_module.device), allow_code=True)
            run.model = pl_module.model
            self.record(self.measure(run))
