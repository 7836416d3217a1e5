"""Hand a sweep's jobs to our own launcher, or to the one of Hydra's that the user names."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from joblib import effective_n_jobs
from joblib.externals.loky.process_executor import TerminatedWorkerError
from omegaconf import DictConfig, OmegaConf

from hrope.cli.arguments import quoted
from hrope.cli.compose import run_hydra, train_settings
from hrope.config import TrainSettings
from hrope.core.console import show_messages
from hrope.core.errors import HropeError
from hrope.core.files import write_error
from hrope.core.processes import STOP_SIGNALS
from hrope.core.user_code import pinned_sources
from hrope.launch.sweep import Sweep, summarise
from hrope.model.base_models import fetch_weights
from hrope.training.options import TrainerOptions
from hrope.training.plan import plan_job

_ATTEMPTS = 3  # joblib gives up on all jobs when one of its workers is killed


def run(jobs: list[tuple[str, TrainSettings]], overrides: list[str], launcher: DictConfig) -> int:
    is_named = any(re.match(r"\+*hydra[/.](launcher|sweeper)\b(?!\.params)", override) for override in overrides)
    if launcher._target_.endswith(".BasicLauncher") and not is_named:
        from hrope.launch import side_by_side

        return side_by_side.run(jobs)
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
    sweep = Sweep(folder, [name for name, _ in jobs], kind, jobs_at_once, os.getpid(), pinned_sources())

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
        show_messages().error("The launcher stopped: %s", error)
    return summarise(sweep)


def _launch_all(sweep: Sweep, argv: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, instead of printing and leaving

    def task(config: DictConfig) -> None:
        job = HydraConfig.get()
        sweep.run_job(int(job.job.num), train_settings(config, job.overrides.task))

    for _ in range(_ATTEMPTS - 1):
        try:
            return run_hydra("train", task, argv)
        except TerminatedWorkerError:
            show_messages().warning("A worker was killed. The unfinished jobs continue from their checkpoints.")
    run_hydra("train", task, argv)


def _prepare_for_cluster(jobs: list[TrainSettings], launcher: DictConfig) -> None:
    """Check that the jobs fit the request, and fetch their corpora and base models: a node often has no network."""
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
    by_store = {(job.corpus.model_dump_json(), job.cache_dir, repr(job.model.graft)): job for job in jobs}
    for settings in by_store.values():
        if graft := plan_job(settings).settings.model.graft:
            fetch_weights(graft)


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
