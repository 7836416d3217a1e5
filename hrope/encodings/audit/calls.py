"""Call an encoding's methods as the model does, and check that each call keeps to the interface."""

import contextlib
import importlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hrope.core.errors import HropeError
from hrope.encodings import interface
from hrope.encodings.interface import Coords, Encoding, Rotation, overrides

_HROPE = Path(interface.__file__).parents[1]
_NOT_THE_ENCODINGS = (
    *(Path(module.__file__ or "").parent for module in (torch, importlib)),
    Path(contextlib.__file__),
    *(_HROPE / part for part in ("cli", "core", "positions", "encodings/audit")),
    *(_HROPE / "encodings" / file for file in ("build.py", "interface.py", "rotary.py")),
)


class Fault(Exception):
    """What is wrong with one method, under which circumstances that showed, and the usual fix."""

    def __init__(self, method: str, what: str, fix: str, when: str = "") -> None:
        super().__init__(f"`{method}` {what}")
        self.method, self.what, self.fix, self.when = method, what, fix, when


class Crash(Fault):
    """An exception in the encoding's code."""


def place(error: BaseException) -> str:
    """Return " at file:line" for the innermost line of the encoding's own code that an error came through, if any."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if not frame.filename.startswith("<frozen") and not any(map(file.is_relative_to, _NOT_THE_ENCODINGS)):
            return f" at {file}:{frame.lineno}"
    return ""


@contextlib.contextmanager
def blaming(method: str, when: str = "") -> Iterator[None]:
    """Turn an exception into a fault of one method."""
    try:
        yield
    except Fault:
        raise
    except (Exception, SystemExit) as error:
        # hrope rewords what a constructor raises, but the line is in the original.
        cause = error.__cause__ if isinstance(error, HropeError) and error.__cause__ else error
        what = f"raises {type(cause).__name__}{place(cause)}: {' '.join(str(cause).split()).rstrip('.')}"
        fix = "It must take any batch size, and windows of 1 to `shape.context` tokens." if when else ""
        raise Crash(method, what, fix, when) from None


class _WatchedCoords(dict[str, Tensor]):
    """Coordinates that note each axis that is asked for in vain."""

    def __init__(self, coords: Coords) -> None:
        super().__init__(coords)
        self.undeclared: list[object] = []

    def __contains__(self, axis: object) -> bool:
        if not (found := super().__contains__(axis)):
            self.undeclared.append(axis)
        return found

    def __missing__(self, axis: str) -> Tensor:
        self.undeclared.append(axis)
        raise KeyError(axis)

    def get(self, axis: str, default: Any = None) -> Any:
        return self[axis] if axis in self else default  # noqa: SIM401


def check_instance(encoding: Encoding) -> None:
    if not hasattr(encoding, "shape") or not hasattr(encoding, "_parameters"):
        raise Fault("__init__", "does not initialise its base class", "Begin it with `super().__init__(shape)`.")
    axes = encoding.axes
    names = isinstance(axes, tuple | list) and all(isinstance(axis, str) and axis for axis in axes)
    if not names or len(set(axes)) < len(axes):
        fix = 'Write for example `axes = ("paragraph", "token")`, or `axes = ("token",)` with the comma.'
        raise Fault("axes", f"is {axes!r}, which is not a tuple of different names", fix)


def call(encoding: Encoding, method: str, tensors: tuple[Tensor, ...], coords: Coords, strict: bool) -> Any:
    """Call one method on `q`, `k` and `x`, and check its result. With `strict`, check what it did to its inputs."""
    (batch, heads, time, _), watched = tensors[0].shape, _WatchedCoords(coords)
    named = dict(zip("qkx", tensors, strict=True)) if method in ("rotate", "logits") else {}
    inputs = named | {f"coords[{axis!r}]": values for axis, values in coords.items()}
    before = {name: values.detach().clone() for name, values in inputs.items()} if strict else {}
    when = f"with a batch of {batch} and windows of {time} token{'s' * (time > 1)}"
    author = method if overrides(encoding, method) else {"rotate": "rotation", "logits": "bias"}.get(method, method)
    try:
        with blaming(author, when):
            result = getattr(encoding, method)(*named.values(), watched)
    finally:
        if strict and watched.undeclared:
            axis = watched.undeclared[0]
            fix = f"Only declared axes are passed. Write `axes = {(axis, *encoding.axes)!r}`."
            raise Fault(method, f"reads the axis {axis!r}, which is not declared in `axes`", fix) from None

    changed = [name for name, old in before.items() if not _same(old, inputs[name])]
    if watched.keys() != coords.keys() or any(watched[axis] is not coords[axis] for axis in coords):
        changed.append("coords")
    if strict and changed:
        fix = "The model uses its inputs again. Write `a = a + b` for `a += b`, or clone first."
        raise Fault(method, f"changes its input {changed[0]} in place", fix)

    if wanted := _unmet(encoding, method, result, batch, heads, time):
        fix = "Check the order of the dimensions, and the dtype."
        raise Fault(method, f"returns {_described(result)}, but must return {wanted}", fix, when)
    return result


def _same(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and (old.equal(new) or old.allclose(new, rtol=0, atol=0, equal_nan=True))


def _unmet(encoding: Encoding, method: str, result: Any, batch: int, heads: int, time: int) -> str | None:
    """Return what the method should have returned, or None if it did."""

    def fits(value: Any, *sizes: Any) -> bool:
        """Each size is a collection of those allowed, or None for any."""
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim != len(sizes):
            return False
        return all(allowed is None or size in allowed for size, allowed in zip(value.shape, sizes, strict=True))

    if method == "rotation":
        return None if result is None or isinstance(result, Rotation) else "a Rotation or None"
    if method == "embed":
        good = result is None or fits(result, (1, batch), [time], [encoding.shape.width])
        return None if good else f"floats of the shape [batch, time, width] = {[batch, time, encoding.shape.width]}"
    if method == "rotate":
        good = isinstance(result, tuple | list) and len(result) == 2
        good = good and all(fits(part, [batch], [heads], [time], None) for part in result)
        good = good and (overrides(encoding, "logits") or result[0].shape == result[1].shape)
        return None if good else f"q and k, both floats of the shape [{batch}, {heads}, {time}, channels]"
    if method == "bias":
        good = result is None or fits(result, (1, batch), (1, heads), [time], [time])
    else:
        good = fits(result, [batch], [heads], [time], [time])
    return None if good else f"floats of the shape [batch, heads, time, time] = {[batch, heads, time, time]}"


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of the shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_described, value[:4]))})"
    return "None" if value is None else f"a {type(value).__name__}"
