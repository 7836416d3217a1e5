"""Start a job's processes, one per device, pass signals on to them, and wait for them all."""

import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from joblib import cpu_count

from data_modules.waiting import STOP_SIGNALS
from hrope.cli.job import SETTINGS_FILE, serve_job
from hrope.config import TrainSettings
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome
from hrope.training.stopping import StopRequest

_GRACE_SECONDS = 10  # for the other processes of a job, once one has failed


def ranks_to_start(options: TrainerOptions) -> int:
    """0 where there is one device, or where torchrun or SLURM has already started a process for each."""
    return 0 if options.started_by() or options.processes == 1 else options.device_count


def launch(
    settings: TrainSettings,
    environment: Mapping[str, str] | None = None,
    jobs_at_once: int = 1,
    told_to_stop: Callable[[], bool] = lambda: False,
) -> tuple[Outcome, int]:
    """The outcome, and the signal that this process received meanwhile, if any."""
    options = TrainerOptions.of(settings)
    ranks = ranks_to_start(options)
    threads = max(1, cpu_count() // (jobs_at_once * max(1, ranks)))
    if jobs_at_once == 1 and os.environ.get("OMP_NUM_THREADS", "").isdigit():
        threads = int(os.environ["OMP_NUM_THREADS"])
    environments = [dict(environment or {})]
    if ranks:
        port = os.environ.get("MASTER_PORT") or str(_free_port())
        shared = environments[0] | {
            "MASTER_PORT": port,
            "WORLD_SIZE": str(options.processes),
            "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        }
        environments = [shared | {"LOCAL_RANK": str(rank)} for rank in range(ranks)]
    inherit = _can_inherit_imports()
    with tempfile.TemporaryDirectory() as name, StopRequest() as stop:
        folder = Path(name)
        (folder / SETTINGS_FILE).write_text(settings.model_dump_json(), encoding="utf-8")
        pids = [_start(folder, variables, threads, inherit) for variables in environments]
        outcomes = _wait(pids, folder, lambda: bool(stop.signal) or told_to_stop())
    worst = next((outcome for outcome in outcomes.values() if outcome.status == "failed"), outcomes[pids[0]])
    if worst.status == "interrupted" and stop.signal:
        worst = Outcome(worst.status, worst.detail, 128 + stop.signal)
    return worst, stop.signal


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _can_inherit_imports() -> bool:
    """Lightning takes seconds to import, so jobs share this process's import. A GPU driver forbids that."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        return False
    import hrope.training.fit  # noqa: F401

    return True


def _start(folder: Path, environment: dict[str, str], threads: int, inherit: bool) -> int:
    sys.stdout.flush()
    parent = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped our handlers
    pid = os.fork()
    if pid == 0:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if pid:
        return pid
    try:
        os.environ.update(environment)
        if inherit:
            serve_job(folder, parent, threads)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        os.execv(sys.executable, [sys.executable, "-m", "hrope.cli.job", str(folder), str(parent), str(threads)])
    finally:
        os._exit(1)


def _wait(pids: list[int], folder: Path, stopping: Callable[[], bool]) -> dict[int, Outcome]:
    """The outcomes, in the order in which the processes ended."""
    outcomes: dict[int, Outcome] = {}
    asked, deadline = False, float("inf")
    while alive := [pid for pid in pids if pid not in outcomes]:
        if stopping() and not asked:
            asked = True
            for pid in alive:
                os.kill(pid, signal.SIGTERM)
        for pid in alive:
            if time.monotonic() > deadline:  # it waits for a partner that is gone
                os.kill(pid, signal.SIGKILL)
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                code = os.waitstatus_to_exitcode(status)
                outcomes[pid] = _outcome(folder / f"{pid}.json", code, asked or stopping())
                if outcomes[pid].status == "failed" or code < 0:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    return outcomes


def _outcome(file: Path, code: int, stopping: bool) -> Outcome:
    try:
        return Outcome(**json.loads(file.read_bytes()))
    except (OSError, ValueError):
        if stopping:
            return Outcome("interrupted", "before training began", 128 + signal.SIGTERM)
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the code {code}"
        return Outcome("failed", f"its process {cause}. If memory ran out, lower micro_batch_size", 1)
