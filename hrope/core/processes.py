"""Processes: a pool of workers, the signals that ask a job to stop, and deadlines for calls that may hang."""

import atexit
import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

from hrope.core.plugins import Sources, pin_sources, pinned_sources

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)  # submitit warns of a time limit with USR2
GRACE_SECONDS = 20  # for a process to save, once its parent has died
ECHO_SECONDS = 1  # one Ctrl-C reaches a job twice within this time: from the terminal, and from its sweep


class Urgency(IntEnum):
    """How firmly a process has been asked to stop."""

    NONE = 0
    SAVE_AND_STOP = 1
    END_NOW = 2


class Interrupted(BaseException):
    """Breaks off a training loop. It is not an `Exception`, so that a user's code does not catch it."""


def within_deadline(call: Callable[[], T], seconds: float = 10) -> T:
    """`call()`, or a TimeoutError. A call that hangs is left in a thread that does not delay the exit."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} seconds")
    return outcome.result()


def asked_threads() -> int | None:
    """The number of threads for each process, if the user has set one."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdigit() and int(text) else None


def postpone_collections() -> None:
    """Make full garbage collections rare. Young objects are collected as often as usual.

    A command would spend a quarter of its start-up on searching the libraries' million objects for garbage.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def end_with(parent: int, grace: float = GRACE_SECONDS) -> None:
    """Once `parent` has died, however it died, send this process a SIGTERM, and end it after `grace` seconds."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _set_up_worker(parent: int, sources: Sources) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive that parent."""
    postpone_collections()
    pin_sources(sources)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with(parent, grace=0)


class Pool(ExitStack):
    """`size` worker processes, which end with the `with` block. A pool of size 0 makes every call in this process.

    The workers import the user's code as this process has read it.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        if size:
            from joblib.externals.loky import ProcessPoolExecutor  # here, since every command imports this module

            arguments = os.getpid(), pinned_sources()
            self._executor = ProcessPoolExecutor(size, initializer=_set_up_worker, initargs=arguments)
            self.callback(self._executor.shutdown, kill_workers=True)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Start a call, and return a function that waits for its result. Without workers, the call is made then."""
        if self.size:
            return self._executor.submit(function, *arguments).result
        return partial(function, *arguments)

    def map(self, function: Callable[..., T], items: Iterable[Any]) -> Iterator[T]:
        """Yield the results in order. Only two items for each worker are read ahead, so memory stays bounded."""
        pending: deque[Callable[[], T]] = deque()
        for item in items:
            pending.append(self.submit(function, item))
            if len(pending) > 2 * self.size:
                yield pending.popleft()()
        for result in pending:
            yield result()


class StopRequest(ExitStack):
    """Within the `with` block, a stop signal is only noted in `signal`, so that a job can stop between two steps.

    A second signal raises the `urgency`. With `can_break_off` it also raises `Interrupted`, to end a step that hangs.
    """

    def __init__(self, can_break_off: bool = False) -> None:
        super().__init__()
        self.can_break_off = can_break_off
        self.signal = 0
        self.urgency = Urgency.NONE
        self._first_at = 0.0

    def _record(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number
        if not self.urgency:
            self.urgency = Urgency.SAVE_AND_STOP
            self._first_at = time.monotonic()
        elif time.monotonic() - self._first_at > ECHO_SECONDS:
            self.urgency = Urgency.END_NOW
            if self.can_break_off:
                raise Interrupted

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                previous = signal.signal(number, self._record)
                self.callback(signal.signal, number, previous)
        return self
