"""A sweep: Hydra's launcher places the jobs, each trains in processes of its own, and a table ends it."""

import logging
import os
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from json import loads
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from joblib import effective_n_jobs
from joblib.externals.loky.process_executor import TerminatedWorkerError
from omegaconf import DictConfig, OmegaConf

from data_modules.base import HropeError
from data_modules.disk import write_error, write_json
from data_modules.waiting import STOP_SIGNALS
from hrope.cli.arguments import quoted
from hrope.cli.compose import run_hydra, train_settings
from hrope.cli.console import print_table, show_messages
from hrope.cli.processes import launch
from hrope.config import TrainSettings
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome, plan_job

log = logging.getLogger("hrope")

_ATTEMPTS = 3  # joblib gives up on all jobs when one of its workers is killed


@dataclass(frozen=True)
class Sweep:
    """Shared with the jobs, wherever they run, through the files in `folder`."""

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

    def run_job(self, config: DictConfig) -> None:
        show_messages()
        number = int(HydraConfig.get().job.num)
        if self.launcher == "joblib":  # Ctrl-C reaches its workers too, and must not kill them
            signal.signal(signal.SIGINT, self.stop)
        if self.outcome(number) is None and not self.is_stopping():
            log.info("Job %d of %d: %s", number + 1, len(self.names), self.names[number])
            settings = train_settings(config, HydraConfig.get().overrides.task)
            with self._own_devices(TrainerOptions.of(settings).device_count) as environment:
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
    def _own_devices(self, count: int) -> Iterator[dict[str, str]]:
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


def run(jobs: list[tuple[str, TrainSettings]], overrides: list[str], launcher: DictConfig) -> int:
    kind = next((name for name in ("joblib", "submitit") if name in launcher._target_), "basic")
    if kind == "submitit":
        _prepare_for_cluster([settings for _, settings in jobs], launcher)
    root = Path(jobs[0][1].run_root).expanduser().resolve() / ".sweeps"
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=root))
    except OSError as error:
        raise write_error(root, error) from error
    argv = ["--multirun", *overrides, f"hydra.sweep.dir={quoted(str(folder))}"]
    jobs_at_once = min(effective_n_jobs(launcher.n_jobs), len(jobs)) if kind == "joblib" else 1
    if kind == "joblib":
        argv += [f"hydra.launcher.n_jobs={jobs_at_once}", "hydra.launcher.batch_size=1"]
    sweep = Sweep(folder, [name for name, _ in jobs], kind, jobs_at_once, os.getpid())

    def on_signal(number: int, _frame: object) -> None:
        sweep.stop(number)
        if "Slurm" in launcher._target_:
            _cancel_slurm_jobs(folder)
            raise HropeError("The sweep's SLURM jobs were cancelled.")

    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
    try:
        with _waiting_for_every_job() if kind == "submitit" else nullcontext():
            _launch_all(sweep, argv)
    except Exception as error:  # whatever the launcher did, the table is owed
        log.error("The launcher stopped: %s", error)
    return _summarise(sweep)


def _launch_all(sweep: Sweep, argv: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, instead of printing and leaving

    def task(config: DictConfig) -> None:
        sweep.run_job(config)

    for _ in range(_ATTEMPTS - 1):
        try:
            return run_hydra("train", task, argv)
        except TerminatedWorkerError:
            log.warning("A worker was killed. The unfinished jobs continue from their checkpoints.")
    run_hydra("train", task, argv)


def _prepare_for_cluster(jobs: list[TrainSettings], launcher: DictConfig) -> None:
    """Check that the jobs fit the request, and build their corpora here: a GPU node often has no network."""
    for settings in jobs:
        options = TrainerOptions.of(settings)
        tasks = [
            OmegaConf.select(launcher, key, throw_on_resolution_failure=False) for key in ("tasks_per_node", "nodes")
        ]
        if tasks not in ([options.devices, options.num_nodes], [1, 1]):  # a single task starts its own processes
            raise HropeError(
                "All jobs of a submitit sweep get the same resources, so give trainer.devices and trainer.num_nodes "
                "one number each, equal to hydra.launcher.tasks_per_node and hydra.launcher.nodes."
            )
    for settings in {(job.corpus.model_dump_json(), job.cache_dir): job for job in jobs}.values():
        plan_job(settings)


@contextmanager
def _waiting_for_every_job() -> Iterator[None]:
    """Hydra's launcher raises at the first job that left no result, while later ones may still be training."""
    from submitit import AutoExecutor

    submit = AutoExecutor.map_array

    def submit_and_wait(*arguments: Any) -> Any:
        jobs = submit(*arguments)
        for job in jobs:
            job.wait()
        return jobs

    AutoExecutor.map_array = submit_and_wait  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        AutoExecutor.map_array = submit  # type: ignore[method-assign]


def _cancel_slurm_jobs(folder: Path) -> None:
    ids = {file.name.removesuffix("_submitted.pkl") for file in folder.rglob("*_submitted.pkl")}
    if ids:
        subprocess.run(["scancel", *sorted(ids)], check=False, timeout=60)


def _summarise(sweep: Sweep) -> int:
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
