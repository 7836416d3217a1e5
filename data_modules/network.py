"""Bound the wait for a service that may not be there."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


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
