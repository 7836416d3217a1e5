"""Run a job in processes of its own, one for each device: start them, pass signals on, and wait for them all."""

import logging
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
from typing import Any, NamedTuple

from joblib import cpu_count

from hrope.config import TrainSettings
from hrope.core.console import show_messages
from hrope.core.errors import HropeError
from hrope.core.processes import STOP_SIGNALS, StopRequest, Urgency, asked_threads, end_with
from hrope.core.user_code import Sources, pin_sources, pinned_sources
from hrope.training.job import train
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome

_GRACE_SECONDS = 10  # for the other ranks of a job, once one has left them
POLL_SECONDS = 0.05


class Message(NamedTuple):
    """A job's log record, for the process that started it to show."""

    level: int
    text: str
    steps: tuple[int, int] | None  # in a report of progress, the steps that are done and all steps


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
    told_to_stop: Callable[[], Urgency] = lambda: Urgency.NONE,
) -> tuple[Outcome, int]:
    """Train in child processes. Gives the outcome, and the signal that this process received meanwhile, or 0."""
    with StopRequest() as stop:
        processes = JobProcesses(settings, environment or {}, jobs_at_once)
        while not (outcome := processes.poll(max(stop.urgency, told_to_stop()))):
            time.sleep(POLL_SECONDS)
    stopped = outcome.status == "interrupted" and stop.signal
    return replace(outcome, exit_code=128 + stop.signal) if stopped else outcome, stop.signal


class JobProcesses:
    """Starts a job's ranks. With `forwards`, they send their messages here instead of printing them."""

    def __init__(
        self, settings: TrainSettings, environment: Mapping[str, str], jobs_at_once: int, forwards: bool = False
    ) -> None:
        context, options = multiprocessing.get_context(_start_method()), TrainerOptions.of(settings)
        ranks, environments = _ranks_to_start(options), [dict(environment)]
        threads = asked_threads() or max(1, cpu_count() // (jobs_at_once * max(1, ranks)))
        if forwards or jobs_at_once > 1:  # their progress bars would overwrite each other
            settings = settings.model_copy(update={"trainer": settings.trainer | {"enable_progress_bar": False}})
        if ranks:
            meeting = {
                "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
                "MASTER_PORT": os.environ.get("MASTER_PORT") or str(free_port()),
                "WORLD_SIZE": str(options.processes),
            }
            environments = [environments[0] | meeting | {"LOCAL_RANK": str(rank)} for rank in range(ranks)]
        self._children: dict[Any, Connection] = {}
        for variables in environments:
            receiver, sender = context.Pipe(duplex=False)
            arguments = settings, pinned_sources(), variables, threads, os.getpid(), sender, forwards
            child = context.Process(target=_serve, args=arguments)  # type: ignore[attr-defined]
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped our handlers
            child.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            sender.close()
            self._children[child] = receiver
        self._messages: list[Message] = []
        self._sent: dict[Any, Outcome] = {}
        self._ended: dict[Any, Outcome] = {}  # in the order in which they ended
        self._asked, self._deadline = False, float("inf")

    def take_messages(self) -> list[Message]:
        messages, self._messages = self._messages, []
        return messages

    def poll(self, urgency: Urgency) -> Outcome | None:
        """Return the job's outcome once all its ranks have ended. Any `urgency` stops them."""
        rank_zero, alive = next(iter(self._children)), [child for child in self._children if child not in self._ended]
        if urgency and not self._asked:
            self._asked = True
            for child in alive:
                child.terminate()
        for child in alive:
            if urgency == Urgency.END_NOW or time.monotonic() > self._deadline:  # it hangs, or its partner is gone
                child.kill()
            code = child.exitcode  # first, so that all that it sent before its end is read
            self._receive(child)
            if code is not None:
                self._ended[child] = outcome = self._sent.get(child) or _silent_outcome(code, self._asked)
                if outcome.status == "failed" or code < 0 or (child is rank_zero and outcome.status == "skipped"):
                    self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
        if len(self._ended) < len(self._children):
            return None
        failed = [outcome for outcome in self._ended.values() if outcome.status == "failed"]
        return failed[0] if failed and self._ended[rank_zero].status != "skipped" else self._ended[rank_zero]

    def _receive(self, child: Any) -> None:
        with suppress(EOFError, OSError):
            while self._children[child].poll():
                if isinstance(received := self._children[child].recv(), Outcome):
                    self._sent[child] = received
                else:
                    self._messages.append(received)


def own_gpus(slot: int, count: int) -> dict[str, str]:
    """The environment that gives each of the jobs that run side by side `count` GPUs of its own."""
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    gpus = list(filter(None, visible.split(",")))
    mine = [gpus[(slot * count + index) % len(gpus)] for index in range(min(count, len(gpus)))]
    return {"CUDA_VISIBLE_DEVICES": ",".join(mine)} if mine else {}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def look_for_gpus_without_cuda() -> None:
    """Make torch ask NVML which GPUs there are, so that a process that only starts jobs does not initialise CUDA."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def _start_method() -> str:
    """Lightning takes seconds to import, so jobs fork from this process's import. A GPU driver forbids that."""
    look_for_gpus_without_cuda()
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        multiprocessing.set_start_method("spawn", force=True)  # a child cannot inherit joblib's own method
        return "spawn"
    import hrope.training.fit  # noqa: F401

    return "fork"


class _Forward(logging.Handler):
    def __init__(self, sender: Connection) -> None:
        super().__init__()
        self.sender = sender

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the sweep has been killed, and this job must still save
            self.sender.send(Message(record.levelno, record.getMessage(), getattr(record, "steps", None)))


def _serve(
    settings: TrainSettings,
    sources: Sources,
    environment: dict[str, str],
    threads: int,
    parent: int,
    sender: Connection,
    forwards: bool,
) -> None:
    """The life of a child: train, send the outcome, and end at once, whatever threads a library has left behind."""
    outcome = Outcome("failed", "the job ended unexpectedly", 1)
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.environ.update(environment)
        log = show_messages()
        if forwards:
            # A fork inherits the streams through which the sweep prints above its bars.
            sys.stdout, sys.stderr = (getattr(each, "rich_proxied_file", each) for each in (sys.stdout, sys.stderr))
            log.handlers = [_Forward(sender)]
            log.setLevel(logging.DEBUG)
        end_with(parent)
        pin_sources(sources)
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
            sender.send(replace(outcome, detail=outcome.detail[:2000]))
            sys.stdout.flush()
        finally:
            os._exit(outcome.exit_code)


def _silent_outcome(code: int, stopping: bool) -> Outcome:
    """That of a process that ended without sending one."""
    if stopping:
        return Outcome("interrupted", "it ended without saving; the same command continues it", 128 + signal.SIGTERM)
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the code {code}"
    return Outcome("failed", f"its process {cause}. If memory ran out, lower micro_batch_size", 1)
