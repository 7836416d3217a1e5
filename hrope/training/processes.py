"""Train a job in child processes, one for each device: start them, pass signals on, and wait for them all.

torch's `elastic_launch` would kill a rank that takes 30 seconds to save, and cannot be polled beside other jobs.
"""

import logging.handlers
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from joblib import cpu_count

from hrope.config import TrainSettings
from hrope.core.errors import HropeError, log, show_messages
from hrope.core.plugins import Sources, pin_sources, pinned_sources
from hrope.core.processes import STOP_SIGNALS, StopRequest, Urgency, asked_threads, end_with
from hrope.training.job import train
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome

POLL_SECONDS = 0.05
_GRACE_SECONDS = 10  # how long the other ranks of a job may go on once one rank has left them


def train_alone(settings: TrainSettings) -> Outcome:
    """Train a single job. A job on one device stays in this process."""
    if not _ranks_to_start(settings):
        return train(settings)
    with StopRequest() as stop:
        processes = JobProcesses(settings, {})
        while not (outcome := processes.poll(stop.urgency)):
            time.sleep(POLL_SECONDS)
    if outcome.status == "interrupted" and stop.signal:
        return replace(outcome, exit_code=128 + stop.signal)
    return outcome


def _ranks_to_start(settings: TrainSettings) -> int:
    """The ranks on this node, or 0 if the job has one device, or if torchrun or srun has started the ranks."""
    options = TrainerOptions.of(settings)
    return 0 if options.started_by() or options.processes == 1 else options.device_count


class JobProcesses:
    """The processes of one running job, which get the `environment` in addition to that of this process.

    With `show`, the processes print no messages and no progress bar. `poll` hands their log records to `show`.
    """

    def __init__(
        self,
        settings: TrainSettings,
        environment: dict[str, str],
        jobs_at_once: int = 1,
        show: Callable[[logging.LogRecord], None] | None = None,
    ) -> None:
        self._show = show
        self._receivers: dict[Any, Connection] = {}  # by child, in the order of the ranks
        self._sent: dict[Any, Outcome] = {}
        self._ended: dict[Any, Outcome] = {}  # in the order in which the children ended
        self._is_stopping = False
        self._deadline = float("inf")

        if show:
            settings = settings.model_copy(update={"trainer": settings.trainer | {"enable_progress_bar": False}})
        environments = [environment]
        if ranks := _ranks_to_start(settings):
            rendezvous = {
                "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
                "MASTER_PORT": os.environ.get("MASTER_PORT") or str(free_port()),
                "WORLD_SIZE": str(TrainerOptions.of(settings).processes),
            }
            environments = [environment | rendezvous | {"LOCAL_RANK": str(rank)} for rank in range(ranks)]
        threads = asked_threads() or max(1, cpu_count() // (jobs_at_once * len(environments)))

        context: Any = multiprocessing.get_context(_start_method())
        for variables in environments:
            receiver, sender = context.Pipe(duplex=False)
            arguments = settings, pinned_sources(), variables, threads, os.getpid(), sender, bool(show)
            child = context.Process(target=_serve, args=arguments)
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped our handlers
            child.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            sender.close()
            self._receivers[child] = receiver

    def poll(self, urgency: Urgency) -> Outcome | None:
        """Return the job's outcome once all its ranks have ended. Any `urgency` stops the ranks."""
        rank_zero = next(iter(self._receivers))
        alive = [child for child in self._receivers if child not in self._ended]
        if urgency and not self._is_stopping:
            self._is_stopping = True
            for child in alive:
                child.terminate()
        for child in alive:
            if urgency == Urgency.END_NOW or time.monotonic() > self._deadline:
                child.kill()
            code = child.exitcode  # read first, so that nothing that the child sent before its end is missed
            self._receive(child)
            if code is None:
                continue
            outcome = self._sent.get(child) or self._silent_outcome(code)
            self._ended[child] = outcome
            # In these cases the other ranks would wait for this one for ever.
            if outcome.status == "failed" or code < 0 or (child is rank_zero and outcome.status == "skipped"):
                self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
        if len(self._ended) < len(self._receivers):
            return None
        failures = [outcome for outcome in self._ended.values() if outcome.status == "failed"]
        if failures and self._ended[rank_zero].status != "skipped":
            return failures[0]
        return self._ended[rank_zero]

    def _receive(self, child: Any) -> None:
        receiver = self._receivers[child]
        with suppress(EOFError, OSError):
            while receiver.poll():
                received = receiver.recv()
                if isinstance(received, Outcome):
                    self._sent[child] = received
                elif self._show:
                    self._show(received)

    def _silent_outcome(self, code: int) -> Outcome:
        """The outcome of a child that ended without sending one."""
        if self._is_stopping:
            detail = "it ended without saving; the same command continues it"
            return Outcome("interrupted", detail, 128 + signal.SIGTERM)
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the code {code}"
        return Outcome("failed", f"its process {cause}. If memory ran out, lower micro_batch_size", 1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _start_method() -> str:
    """Lightning takes seconds to import, so jobs fork from this process's import. A GPU's driver forbids a fork."""
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        return "spawn"
    import hrope.training.fit  # noqa: F401

    return "fork"


class _Forward(logging.handlers.QueueHandler):
    """Sends a child's log records through its pipe."""

    queue: Any

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the sweep has been killed, and this job must still save
            self.queue.send(record)


def _serve(
    settings: TrainSettings,
    sources: Sources,
    environment: dict[str, str],
    threads: int,
    parent: int,
    sender: Any,
    forwards_messages: bool,
) -> None:
    """The life of a child: train, send the outcome, and end at once, whatever threads a library has left behind."""
    outcome = Outcome("failed", "the job ended unexpectedly", 1)
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.environ.update(environment)
        show_messages()
        if forwards_messages:
            # A fork inherits the streams through which the sweep prints above its bars.
            sys.stdout = sys.__stdout__
            sys.stderr = sys.__stderr__
            log.handlers = [_Forward(sender)]
            log.setLevel(logging.DEBUG)
        end_with(parent)
        pin_sources(sources)
        import torch  # only now, when the environment says which GPUs are this child's

        torch.set_num_threads(threads)
        outcome = train(settings)
    except HropeError as error:
        outcome = Outcome("failed", str(error), 1)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("failed", f"{type(error).__name__}: {error}", 1)
    finally:
        try:
            sender.send(replace(outcome, detail=outcome.detail[:2000]))
            sys.stdout.flush()
        finally:
            os._exit(outcome.exit_code)
