"""A sweep under one of Hydra's launchers, where each job leaves its outcome in a file; and the table that ends any."""

import logging
import os
import shutil
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from json import loads
from pathlib import Path

from filelock import FileLock, Timeout

from hrope.config import TrainSettings
from hrope.core.console import print_table, show_messages
from hrope.core.errors import HropeError
from hrope.core.files import write_json
from hrope.core.processes import ECHO_SECONDS, GRACE_SECONDS, Urgency, postpone_collections
from hrope.core.user_code import Sources, pin_sources
from hrope.launch.processes import launch, own_gpus
from hrope.runs.manifest import read_manifest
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
    sources: Sources  # the user's code, as the command first read it

    def outcome(self, number: int) -> Outcome | None:
        file = self.folder / f"outcome-{number}.json"
        return Outcome(**loads(file.read_bytes())) if file.exists() else None

    def stop(self, number: int, _frame: object = None) -> None:
        """Tell the jobs to save and stop, or on a second signal to end at once."""
        if not (self.folder / "stop").exists():
            write_json(self.folder / "stop", number)
        elif self._seconds_stopping() > ECHO_SECONDS:
            (self.folder / "end").touch()

    def _seconds_stopping(self) -> float:
        return time.time() - (self.folder / "stop").stat().st_mtime

    def urgency(self) -> Urgency:
        if not (self.folder / "stop").exists():
            if not self._is_orphaned():
                return Urgency.NONE
            self.stop(signal.SIGTERM)
        is_overdue = self._is_orphaned() and self._seconds_stopping() > GRACE_SECONDS
        return Urgency.END_NOW if is_overdue or (self.folder / "end").exists() else Urgency.SAVE_AND_STOP

    def _is_orphaned(self) -> bool:
        return self.launcher == "joblib" and self.pid not in (os.getpid(), os.getppid())

    def run_job(self, number: int, settings: TrainSettings) -> None:
        """Called wherever the launcher has placed the job."""
        show_messages()
        postpone_collections()
        pin_sources(self.sources)
        if self.launcher == "joblib":  # Ctrl-C reaches its workers too, and must not kill them
            signal.signal(signal.SIGINT, self.stop)
        if self.outcome(number) is None and not self.urgency():
            log.info("Job %d of %d: %s", number + 1, len(self.names), self.names[number])
            with self.own_devices(TrainerOptions.of(settings).device_count) as environment:
                outcome, received = launch(settings, environment, self.jobs_at_once, self.urgency)
            if outcome.status == "failed":
                log.error("%s", outcome.detail)
            if self.launcher == "submitit" and received and outcome.status == "interrupted":
                signal.raise_signal(received)  # submitit's own handler requeues a job that is out of time
                raise SystemExit(outcome.exit_code)  # a preempted job must leave no result: it will run again
            if int(os.environ.get("SLURM_PROCID", 0)) == 0:
                write_json(self.folder / f"outcome-{number}.json", asdict(outcome))
            if received and self.launcher != "submitit" and not self.urgency():
                self.stop(received)
        if self._is_orphaned():
            os._exit(1)

    @contextmanager
    def own_devices(self, count: int) -> Iterator[dict[str, str]]:
        """Jobs that run side by side each hold a slot, and a slot has its own GPUs."""
        if self.jobs_at_once == 1:
            yield {}
            return
        slot, lock = self._free_slot()
        try:
            yield own_gpus(slot, count)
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


def print_outcomes(names: list[str], outcomes: list[Outcome], stop_signal: int) -> int:
    """Print the closing table, and give the exit code."""
    rows = ((name, each.status, _result(each), each.detail) for name, each in zip(names, outcomes, strict=True))
    print_table("Sweep", ["job", "status", "validation", "detail"], rows)
    counts = Counter({"finished": 0, "skipped": 0, "failed": 0})
    counts.update(outcome.status for outcome in outcomes)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return 0 if counts["finished"] + counts["skipped"] == len(outcomes) else 128 + stop_signal if stop_signal else 1


def _result(outcome: Outcome) -> str:
    """The last validation of a run that is over. Its detail is then its folder, unless that was not kept."""
    with suppress(HropeError):
        if outcome.status in ("finished", "skipped"):
            manifest = read_manifest(Path(outcome.detail))
            found = {"loss": manifest.last_validation_loss, "accuracy": manifest.last_validation_accuracy}
            return ", ".join(f"{name} {value:.3f}" for name, value in found.items() if value is not None)
    return ""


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
    code = print_outcomes(sweep.names, outcomes, int(stop.read_text()) if stop.exists() else 0)
    if sweep.launcher != "submitit":  # which keeps its jobs' logs there
        shutil.rmtree(sweep.folder, ignore_errors=True)
    return code
