"""Signals and deadlines: stop at a good moment, and do not wait for ever on a service or on a parent that is gone."""

import atexit
import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)  # submitit warns of a time limit with USR2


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
    """The threads for each process, if the user has set them."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) or None if text.isdigit() else None


def postpone_collections() -> None:
    """Save a command a quarter of its start-up, which goes to searching the libraries' million objects for garbage.

    Young objects are collected as often as before.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def when_orphaned(parent: int, react: Callable[[], object]) -> None:
    """Call `react` in a thread once `parent` has died, however it died."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        react()

    threading.Thread(target=watch, daemon=True).start()


def serve(parent: int) -> None:
    """Set up a worker process: its parent answers Ctrl-C, and it does not outlive that parent."""
    postpone_collections()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    when_orphaned(parent, lambda: os._exit(1))


class StopRequest:
    """While it is entered, a stop signal is only noted in `signal`, to be acted on between two steps."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def _record(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._record) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
