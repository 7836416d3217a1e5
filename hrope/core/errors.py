"""The error for faults that a user can mend, and its commonest messages."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError


class HropeError(Exception):
    """A fault that the user can mend. The message names the cause and the fix.

    >>> hrope.load_run("nowhere")
    Traceback (most recent call last):
    hrope.core.errors.HropeError: nowhere is no run folder: it has no run.json.
    """


def unknown_choice(kind: str, given: str, choices: Iterable[str], also_near: Iterable[str] = ()) -> HropeError:
    """The error for a mistyped name: it gives the nearest choice, then all of them."""
    names = sorted(choices)
    others = list(also_near)
    nearest = [name for name in others if name.endswith(f".{given}")]
    nearest = nearest or difflib.get_close_matches(given, names + others, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return HropeError(f"Unknown {kind} '{given}'.{hint} Choices: {', '.join(names)}.")


def refuse_if_newer(path: Path, error: Exception) -> None:
    """A stored file with a key or a choice that we do not know is not damaged: a later release wrote it."""
    for fault in error.errors() if isinstance(error, ValidationError) else ():
        if fault["type"] in ("extra_forbidden", "literal_error"):
            key = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))  # without names of types
            raise HropeError(
                f"{path} was written by a newer hrope: this one does not know {key}={fault['input']}. "
                "Upgrade hrope to open it."
            ) from None
