"""The state of a sweep: each job trains in processes of its own and leaves its outcome, and a table ends it."""

import logging
import os
import shutil
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from json import loads
from pathlib import Path

from filelock import FileLock, Timeout

from hrope.config import TrainSettings
from hrope.core.console import print_table, show_messages
from hrope.core.files import write_json
from hrope.launch.processes import launch
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome

log = logging.getLogger("hrope")


@dataclass(frozen=True)
class Sweep:
    """A sweep shares its state with its jobs, wherever they run, through the files in `folder`."""

    folder: Path
    names: list[str]
    launcher: str  # basic, joblib or submitit
    jobs_at_once: int
    pid: int

    def outcome(self, number: int) -> Outcome | None:
        file = self.folder / f"outcome-{number}.json"
        return Outcome(**loads(file.read_bytes())) if file.exists() else None

    def stop(self, number: int, _frame: object = None) -> None:
        if not (self.folder / "stop").exists():
            write_json(self.folder / "stop", number)

    def is_stopping(self) -> bool:
        return (self.folder / "stop").exists() or self._is_orphaned()

    def _is_orphaned(self) -> bool:
        return self.launcher == "joblib" and self.pid not in (os.getpid(), os.getppid())

    def run_job(self, number: int, settings: TrainSettings) -> None:
        """Called wherever the launcher has placed the job."""
        show_messages()
        if self.launcher == "joblib":  # Ctrl-C reaches its workers too, and must not kill them
            signal.signal(signal.SIGINT, self.stop)
        if self.outcome(number) is None and not self.is_stopping():
            log.info("Job %d of %d: %s", number + 1, len(self.names), self.names[number])
            if self.jobs_at_once > 1:  # their progress bars would overwrite each other
                settings = settings.model_copy(update={"trainer": settings.trainer | {"enable_progress_bar": False}})
            with self.own_devices(TrainerOptions.of(settings).device_count) as environment:
                outcome, received = launch(settings, environment, self.jobs_at_once, self.is_stopping)
            if outcome.status == "failed":
                log.error("%s", outcome.detail)
            if self.launcher == "submitit" and received and outcome.status == "interrupted":
                signal.raise_signal(received)  # submitit's own handler requeues a job that is out of time
                raise SystemExit(outcome.exit_code)  # a preempted job must leave no result: it will run again
            if int(os.environ.get("SLURM_PROCID", 0)) == 0:
                write_json(self.folder / f"outcome-{number}.json", asdict(outcome))
            if received and self.launcher != "submitit":
                self.stop(received)
        if self._is_orphaned():
            os._exit(1)

    @contextmanager
    def own_devices(self, count: int) -> Iterator[dict[str, str]]:
        """Jobs that run side by side each hold a slot, and a slot has its own GPUs."""
        if self.jobs_at_once == 1:
            yield {}
            return
        import torch

        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (
            list(filter(None, visible.split(",")))
            if visible is not None
            else list(map(str, range(torch.cuda.device_count())))
        )
        slot, lock = self._free_slot()
        try:
            mine = [gpus[(slot * count + i) % len(gpus)] for i in range(min(count, len(gpus)))]
            yield {"CUDA_VISIBLE_DEVICES": ",".join(mine)} if mine else {}
        finally:
            lock.release()

    def _free_slot(self) -> tuple[int, FileLock]:
        slot = 0
        while True:
            lock = FileLock(self.folder / f"slot-{slot}.lock")
            try:
                lock.acquire(timeout=0)
                return slot, lock
            except Timeout:
                slot += 1


def summarise(sweep: Sweep) -> int:
    """Print the table of outcomes, and give the exit code."""
    stop = sweep.folder / "stop"
    unknown = (
        Outcome("interrupted", "its SLURM job was cancelled")
        if stop.exists()
        else Outcome("failed", f"it left no outcome; see the logs in {sweep.folder}", 1)
    )
    missing = unknown if sweep.launcher == "submitit" else Outcome("not started")
    outcomes = [sweep.outcome(number) or missing for number in range(len(sweep.names))]
    print_table(
        "Sweep",
        ["job", "status", "detail"],
        ((n, o.status, o.detail) for n, o in zip(sweep.names, outcomes, strict=True)),
    )
    counts = Counter({"finished": 0, "skipped": 0, "failed": 0})
    counts.update(outcome.status for outcome in outcomes)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    complete = counts["finished"] + counts["skipped"] == len(outcomes)
    code = 0 if complete else 128 + int(stop.read_text()) if stop.exists() else 1
    if sweep.launcher != "submitit":  # which keeps its jobs' logs there
        shutil.rmtree(sweep.folder, ignore_errors=True)
    return code
