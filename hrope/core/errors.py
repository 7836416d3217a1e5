"""How hrope speaks to a user: the error for faults that the user can mend, the log, and shared messages."""

import difflib
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

log = logging.getLogger("hrope")

_PAUSES = (2, 20)  # seconds to wait for a busy Hub
# Why a download from the Hub failed, by HTTP status or by the name of an error's class. Names are used because the
# Hub's client has changed its HTTP library between releases. The Hub answers alike for private and missing things.
_ABSENT = {401, 403, 404, "DatasetNotFoundError"}
_BUSY = {408, 429, *range(500, 600), "ReadTimeout"}
_UNREACHABLE = {*_BUSY, "ConnectionError", "TimeoutError", "TransportError", "LocalEntryNotFoundError"}


class HropeError(Exception):
    """A fault that the user can mend. The message names the cause and the fix.

    >>> hrope.load_run("nowhere")
    Traceback (most recent call last):
    hrope.core.errors.HropeError: nowhere is no run folder: it has no run.json.
    """


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, so that a progress bar can keep the message above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages() -> None:
    """Send hrope's log to stderr."""
    log.handlers = [_Messages()]
    log.propagate = False
    log.setLevel(logging.INFO)


def one_line(error: object) -> str:
    """The beginning of another library's error, fit to be quoted in a message of ours."""
    return " ".join(str(error).split())[:300]


@contextmanager
def built_from_settings(target: str | None) -> Iterator[None]:
    """Within this block, a user's class or function is called with its settings, and may raise anything."""
    try:
        yield
    except Exception as error:
        raise HropeError(f"{target} rejects its settings ({type(error).__name__}: {error}).") from error


def unknown_choice(kind: str, given: str, choices: Iterable[str], also_near: Sequence[str] = ()) -> HropeError:
    """The error for a mistyped name. It suggests the nearest of `choices` and `also_near`, and lists `choices`."""
    names = sorted(choices)
    nearest = [name for name in also_near if name.endswith(f".{given}")]
    nearest = nearest or difflib.get_close_matches(given, [*names, *also_near], n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return HropeError(f"Unknown {kind} '{given}'.{hint} Choices: {', '.join(names)}.")


def refuse_if_newer(path: Path, error: Exception) -> None:
    """A stored file with a key or a choice that we do not know is not damaged: a later release wrote it."""
    if not isinstance(error, ValidationError):
        return
    for fault in error.errors():
        if fault["type"] in ("extra_forbidden", "literal_error"):
            key = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))  # without names of types
            raise HropeError(
                f"{path} was written by a newer hrope: this one does not know {key}={fault['input']}. "
                "Upgrade hrope to open it."
            ) from None


@contextmanager
def explained(what: str, keys: str, instead: str) -> Iterator[None]:
    """Explain a failed download of `what` from the Hub. The settings `keys` name it, and `instead` is a way round."""
    try:
        yield
    except Exception as error:  # datasets, the Hub's client and the network each raise their own
        cause = f"{type(error).__name__}: {one_line(error)}"
        if _signs(error) & _ABSENT:
            message = (
                f"On the Hub, {what} was not found ({cause}). Check {keys}; a private or gated one needs "
                "`hf auth login`."
            )
        elif _signs(error) & _UNREACHABLE:
            message = (
                f"The Hub is not reachable, so {what} could not be fetched ({cause}). Check your connection, "
                f"HF_HUB_OFFLINE and HF_HUB_ETAG_TIMEOUT, try again later, or {instead}."
            )
        else:
            message = f"Could not load {what} ({cause}). Check {keys}, or {instead}."
        raise HropeError(message) from error


def patiently(fetch: Callable[[], Any]) -> Any:
    """Call `fetch`, and up to twice more if the Hub asks us to wait or is slow to answer."""
    for pause in _PAUSES:
        try:
            return fetch()
        except Exception as error:
            if not _signs(error) & _BUSY:
                raise
        time.sleep(pause)
    return fetch()


def _signs(error: BaseException | None) -> set[object]:
    """The HTTP statuses and the class names of an error and of its causes."""
    if error is None:
        return set()
    status = getattr(getattr(error, "response", None), "status_code", None)
    return {status, *(kind.__name__ for kind in type(error).__mro__), *_signs(error.__cause__)}
