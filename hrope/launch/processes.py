"""Run a job in processes of its own, one for each device: start them, pass signals on, and wait for them all."""

import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from joblib import cpu_count

from hrope.config import TrainSettings
from hrope.core.console import show_messages
from hrope.core.errors import HropeError
from hrope.core.processes import STOP_SIGNALS, StopRequest, when_orphaned
from hrope.training.job import train
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome

_GRACE_SECONDS = 10  # for the other ranks of a job, once one has left them


def probe(run: Any) -> dict[str, float]:
    """The well's depth, for a job's metrics. Training may not import the analyses, so it is handed this."""
    from hrope.analyses.well.probe import probe_well

    return probe_well(run)


def run_alone(settings: TrainSettings) -> int:
    """Train a single job, in this process if it needs no other, and give the exit code."""
    outcome = launch(settings)[0] if _ranks_to_start(TrainerOptions.of(settings)) else train(settings, probe)
    if outcome.status == "failed":
        raise HropeError(outcome.detail)
    if outcome.status != "skipped":
        show_messages().info("%s: %s", outcome.status.capitalize(), outcome.detail)
    return outcome.exit_code


def _ranks_to_start(options: TrainerOptions) -> int:
    """0 where there is one device, or where torchrun or srun has already started a process for each."""
    return 0 if options.started_by() or options.processes == 1 else options.device_count


def launch(
    settings: TrainSettings,
    environment: Mapping[str, str] | None = None,
    jobs_at_once: int = 1,
    told_to_stop: Callable[[], bool] = lambda: False,
) -> tuple[Outcome, int]:
    """Train in child processes. Gives the outcome, and the signal that this process received meanwhile, or 0."""
    context, options = multiprocessing.get_context(_start_method()), TrainerOptions.of(settings)
    ranks = _ranks_to_start(options)
    threads = max(1, cpu_count() // (jobs_at_once * max(1, ranks)))
    if jobs_at_once == 1 and os.environ.get("OMP_NUM_THREADS", "").isdigit():
        threads = int(os.environ["OMP_NUM_THREADS"])
    environments = [dict(environment or {})]
    if ranks:
        meeting = {
            "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
            "MASTER_PORT": os.environ.get("MASTER_PORT") or str(free_port()),
            "WORLD_SIZE": str(options.processes),
        }
        environments = [environments[0] | meeting | {"LOCAL_RANK": str(rank)} for rank in range(ranks)]
    children: dict[Any, Connection] = {}
    with StopRequest() as stop:
        for variables in environments:
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(settings, variables, threads, os.getpid(), sender))  # type: ignore[attr-defined]
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped our handlers
            child.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            children[child] = receiver
        outcomes = _wait(children, lambda: bool(stop.signal) or told_to_stop())
    of_rank_zero = outcomes[next(iter(children))]
    failed = [outcome for outcome in outcomes.values() if outcome.status == "failed"]
    worst = failed[0] if failed and of_rank_zero.status != "skipped" else of_rank_zero
    stopped = worst.status == "interrupted" and stop.signal
    return replace(worst, exit_code=128 + stop.signal) if stopped else worst, stop.signal


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _start_method() -> str:
    """Lightning takes seconds to import, so jobs fork from this process's import. A GPU driver forbids that."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        multiprocessing.set_start_method("spawn", force=True)  # a child cannot inherit joblib's own method
        return "spawn"
    import hrope.training.fit  # noqa: F401

    return "fork"


def _serve(settings: TrainSettings, environment: dict[str, str], threads: int, parent: int, sender: Connection) -> None:
    """The life of a child: train, send the outcome, and end at once, whatever threads a library has left behind."""
    outcome = Outcome("failed", "the job ended unexpectedly", 1)
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.environ.update(environment)
        show_messages()
        when_orphaned(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))
        import torch

        torch.set_num_threads(threads)
        outcome = train(settings, probe)
    except HropeError as error:
        outcome = Outcome("failed", str(error), 1)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("failed", f"{type(error).__name__}: {error}", 1)
    finally:
        try:
            sender.send(replace(outcome, detail=outcome.detail[:2000]))  # no more than a pipe holds unread
            sys.stdout.flush()
        finally:
            os._exit(outcome.exit_code)


def _wait(children: dict[Any, Connection], stopping: Callable[[], bool]) -> dict[Any, Outcome]:
    """Each child's outcome, in the order in which they ended."""
    outcomes: dict[Any, Outcome] = {}
    asked, deadline = False, float("inf")
    while alive := [child for child in children if child not in outcomes]:
        if stopping() and not asked:
            asked = True
            for child in alive:
                child.terminate()
        for child in alive:
            if time.monotonic() > deadline:  # it waits for a partner that is gone
                child.kill()
            if child.exitcode is not None:
                outcomes[child] = _outcome(children[child], child.exitcode, asked or stopping())
                status, is_rank_zero = outcomes[child].status, child is next(iter(children))
                if status == "failed" or child.exitcode < 0 or (is_rank_zero and status == "skipped"):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    return outcomes


def _outcome(receiver: Connection, code: int, stopping: bool) -> Outcome:
    with receiver, suppress(EOFError):
        if receiver.poll():
            return receiver.recv()
    if stopping:
        return Outcome("interrupted", "before training began", 128 + signal.SIGTERM)
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the code {code}"
    return Outcome("failed", f"its process {cause}. If memory ran out, lower micro_batch_size", 1)
