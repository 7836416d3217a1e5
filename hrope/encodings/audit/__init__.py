"""The audit of a position encoding: it must be causal, keep examples apart, and keep to the interface."""

from typing import Any

from hrope.core.errors import HropeError
from hrope.encodings.audit.faults import require_sound
from hrope.encodings.audit.report import Report, measure
from hrope.encodings.audit.trial import Maker
from hrope.encodings.interface import Encoding, Shape

__all__ = ["Report", "audit", "check_encoding", "require_sound"]

PUBLISHED_SHAPE = Shape(layer=0, layers=8, heads=8, head_dim=64, width=512, context=1024)


def check_encoding(cls: type[Encoding], /, shape: Shape = PUBLISHED_SHAPE, **kwargs: Any) -> Report:
    """Audit a subclass of `Encoding`, built as `cls(shape, **kwargs)` for each layer. A fault raises HropeError.

    The default shape is that of `scale=paper`. The report also gives the encoding's cost beside RoPE's.

    >>> small = hrope.encodings.Shape(layer=0, layers=2, heads=2, head_dim=8, width=16, context=16)
    >>> hrope.check_encoding(hrope.encodings.Rope, small, base=500).shift_invariant
    {'token': True}
    """
    if not (isinstance(cls, type) and issubclass(cls, Encoding)):
        given = f"an instance of {type(cls).__name__}" if not isinstance(cls, type) else cls.__name__
        raise HropeError(f"check_encoding takes a subclass of hrope.Encoding, the class itself, but got {given}.")
    if not isinstance(shape, Shape):
        raise HropeError(f"shape must be a hrope.encodings.Shape, not {shape!r}. Give other arguments by name.")
    return audit(lambda layer: cls(layer, **kwargs), shape, cls.__name__)


def audit(make: Maker, shape: Shape, name: str) -> Report:
    """Raise an HropeError on any fault of the encoding that `make` builds, and otherwise return its report."""
    require_sound(make, shape, name, exhaustive=True)
    return measure(make, shape, name)
