"""Hydra's launchers, which say where the one sweep of `hrope.training.sweep` runs.

`basic` and `joblib` mean this machine, and only set how many jobs run at once. Any other launcher, such as
submitit's, takes each job to another place, where the job runs as a sweep of one.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
from joblib import effective_n_jobs
from omegaconf import DictConfig, OmegaConf

from hrope.cli.arguments import quoted
from hrope.cli.compose import compose, run_hydra
from hrope.config import TrainSettings
from hrope.core.errors import HropeError, log, show_messages
from hrope.core.files import check_writable, write_json
from hrope.core.plugins import Sources, pin_sources, pinned_sources
from hrope.core.processes import STOP_SIGNALS, Interrupted, postpone_collections
from hrope.model.base_models import fetch_weights
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome, plan_job
from hrope.training.sweep import Sweep, room_for


class Launcher:
    """The launcher that the `overrides` of one job choose."""

    def __init__(self, overrides: list[str]) -> None:
        self.overrides = overrides
        self.config = compose("train", overrides).hydra.launcher
        self.name = self.config._target_.rpartition(".")[2]
        # torch then asks NVML for the GPUs, so that a process that only starts jobs does not initialise CUDA.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

    def at_once(self, jobs: list[TrainSettings]) -> int:
        """How many of these jobs run at the same time."""
        if self.name == "JoblibLauncher":
            return min(len(jobs), effective_n_jobs(self.config.n_jobs))
        if self.name != "BasicLauncher":
            return len(jobs)
        if any(re.match(r"\+*hydra[/.](launcher|sweeper)\b(?!\.params)", override) for override in self.overrides):
            return 1  # the user has named the basic launcher, which is otherwise only Hydra's default
        return min(len(jobs), *map(room_for, jobs))

    def run(self, sweep: Sweep) -> None:
        """Train the sweep's jobs, and fill in their outcomes."""
        jobs = [settings for _, settings in sweep.jobs]
        if self.name in ("BasicLauncher", "JoblibLauncher"):
            return sweep.run(self.at_once(jobs))

        if "submitit" in self.config._target_:
            self._prepare_for_cluster(jobs)
        root = Path(jobs[0].run_root).expanduser().resolve() / ".sweeps"
        check_writable(root)
        folder = Path(tempfile.mkdtemp(dir=root))

        def cancel(number: int, _frame: object) -> None:
            sweep.stop_signal = number
            self._cancel(folder)
            raise Interrupted

        with ExitStack() as handlers, suppress(Interrupted):
            for stop_signal in STOP_SIGNALS:
                previous = signal.signal(stop_signal, cancel)
                handlers.callback(signal.signal, stop_signal, previous)
            self._submit_and_wait(sweep, folder)

        for number in range(len(jobs)):
            if (file := folder / f"outcome-{number}.json").exists():
                sweep.outcomes[number] = Outcome(**json.loads(file.read_bytes()))
            elif sweep.stop_signal:
                sweep.outcomes[number] = Outcome("interrupted", "its job was cancelled")
            else:
                sweep.outcomes[number] = Outcome("failed", f"it left no outcome; see the logs in {folder}", 1)

    def _prepare_for_cluster(self, jobs: list[TrainSettings]) -> None:
        """Check that the jobs fit the request, and fetch their corpora and base models: a node may have no network."""
        keys = "tasks_per_node", "nodes"
        tasks = [OmegaConf.select(self.config, key, throw_on_resolution_failure=False) for key in keys]
        for options in map(TrainerOptions.of, jobs):
            if tasks not in ([options.devices, options.num_nodes], [1, 1]):  # a single task starts its own ranks
                raise HropeError(
                    "All jobs of a submitit sweep get the same resources, so give trainer.devices and "
                    "trainer.num_nodes one number each, equal to hydra.launcher.tasks_per_node and "
                    "hydra.launcher.nodes."
                )
        by_store = {(job.corpus.model_dump_json(), job.cache_dir, repr(job.model.graft)): job for job in jobs}
        for settings in by_store.values():
            if graft := plan_job(settings).settings.model.graft:
                fetch_weights(graft)

    def _submit_and_wait(self, sweep: Sweep, folder: Path) -> None:
        """Have Hydra sweep over the jobs' numbers."""
        os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises an error, where it would print it and exit
        task = partial(_train_in_place, sweep, folder, pinned_sources())
        numbers = f"+job=range({len(sweep.jobs)})"
        try:
            run_hydra("train", task, ["--multirun", *self.overrides, numbers, f"hydra.sweep.dir={quoted(str(folder))}"])
        except Exception as error:
            log.error("The launcher stopped: %s", error)
            # submitit's launcher gives up at the first job that has died, while later jobs may still be training.
            submitted = _submitted(folder)
            psutil.wait_procs(_local_processes(submitted))
            if self.name == "SlurmLauncher":
                from submitit import SlurmJob

                for job_id, job_folder in submitted.items():
                    SlurmJob(job_folder, job_id).wait()

    def _cancel(self, folder: Path) -> None:
        submitted = _submitted(folder)
        for process in _local_processes(submitted):
            process.send_signal(signal.SIGINT)
        if submitted and self.name == "SlurmLauncher":
            subprocess.run(["scancel", *submitted], check=False, timeout=60)


def _submitted(folder: Path) -> dict[str, Path]:
    """The folders of the jobs that submitit has submitted, by the jobs' ids."""
    return {file.name.removesuffix("_submitted.pkl"): file.parent for file in folder.rglob("*_submitted.pkl")}


def _local_processes(submitted: dict[str, Path]) -> list[psutil.Process]:
    """Under `submitit_local`, a job's id is the id of a child process."""
    return [child for child in psutil.Process().children() if str(child.pid) in submitted]


def _train_in_place(whole: Sweep, folder: Path, sources: Sources, config: DictConfig) -> None:
    """Train one job where the launcher has placed it, and leave its outcome in the sweep's folder."""
    show_messages()
    postpone_collections()
    pin_sources(sources)
    sweep = Sweep([whole.jobs[config.job]])
    sweep.run(at_once=1)
    (outcome,) = sweep.outcomes
    if sweep.stop_signal and outcome.status in ("interrupted", "not started"):
        signal.raise_signal(sweep.stop_signal)  # submitit's own handler requeues a job that is out of time
        raise SystemExit(128 + sweep.stop_signal)  # a preempted job must leave no result, since it will run again
    if os.environ.get("SLURM_PROCID", "0") == "0":
        write_json(folder / f"outcome-{config.job}.json", asdict(outcome))
