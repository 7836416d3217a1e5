"""What every other module may need: the error type, seeds, digests and the settings base class."""

import difflib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError


class HropeError(Exception):
    """A fault that the user can mend. The message names the cause and the fix."""


class Settings(BaseModel):
    """Immutable, validated settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def digest(value: object) -> str:
    """A hash of JSON-like data that is the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def derive_seed(seed: int, purpose: str, *where: int | str) -> int:
    """A 63-bit seed that depends on its arguments and on nothing else."""
    return int(digest([seed, purpose, *where])[:16], 16) >> 1


def derive_rng(seed: int, purpose: str, *where: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, *where))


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
