"""What the user sees of a run: warnings about its budget, then a bar on a terminal or lines in a log file."""

import logging
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hrope.training.checkpoint import MetricsRow

log = logging.getLogger("hrope")

_SECONDS_BETWEEN_LINES = 30
_MANY_PASSES = 4


class ProgressDisplay:
    def __init__(self, first_step: int, steps: int, tokens_per_step: int, enabled: bool) -> None:
        console = Console(stderr=True)
        columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, disable=not (enabled and console.is_terminal))
        self._task = self._bar.add_task("starting", total=steps, completed=first_step)
        self._steps, self._tokens_per_step = steps, tokens_per_step
        self._latest: MetricsRow = {}
        self._next_line = 0.0

    def __enter__(self) -> "ProgressDisplay":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, step: int, row: MetricsRow) -> None:
        """`row` is empty at a step that logs nothing."""
        self._bar.update(self._task, completed=step)
        if row:
            self._show(row)

    def _show(self, row: MetricsRow) -> None:
        self._latest |= row
        step, speed = int(row["step"]), row["tokens_per_second"]
        left = timedelta(seconds=round((self._steps - step) * self._tokens_per_step / speed))
        parts = [f"loss {row['train_loss']:.3f}", f"{speed:,.0f} tokens/s", f"{left} left"]
        if "val_loss" in self._latest:
            parts.insert(1, f"val {self._latest['val_loss']:.3f}")
        if "val_accuracy" in self._latest:
            parts.insert(2, f"accuracy {self._latest['val_accuracy']:.3f}")
        self._bar.update(self._task, description="  ".join(parts))
        is_due = self._bar.disable and (time.monotonic() >= self._next_line or step == self._steps)
        if is_due:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        level, line = logging.INFO if is_due else logging.DEBUG, f"step {step}/{self._steps}  {'  '.join(parts)}"
        log.log(level, "%s", line, extra={"steps": (step, self._steps)})  # a sweep draws its bars from these


def warn_of_budget(budget: int, training_tokens: float, hours: float, accelerator: str) -> None:
    if accelerator == "cpu" and hours >= 1:
        log.warning(
            "This run will take about %s hours on this CPU. scale=laptop takes minutes; this scale is "
            "meant for a GPU. Ctrl-C stops it, and the same command continues it.",
            f"{hours:,.0f}",
        )
    if (passes := budget / training_tokens) > _MANY_PASSES:
        log.warning(
            "The budget is %s passes over the %s training tokens, so the model may memorise them. "
            "Watch val_loss, or lower steps.",
            f"{passes:,.0f}",
            f"{training_tokens:,}",
        )
