"""Does a curve that falls come back up? A parabola also fits a step that levels off, so this looks at the points."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hrope.stats.intervals import Resampling

_SMALLEST_RISE = 0.2  # of the depth


class Dip(NamedTuple):
    bottom: int  # the displacement of its lowest point
    comes_back: bool


def find_dip(curve: Mapping[int, np.ndarray], resampling: Resampling, near: int) -> Dip | None:
    """The dip of a curve of replicates by displacement, if its bottom is significantly below zero.

    The bottom is the lowest point up to `near`, or further out if the curve still falls there.
    """
    mean = {k: float(replicates[0].mean()) for k, replicates in curve.items()}
    bottom = min((k for k in mean if k <= near), key=mean.__getitem__, default=None)
    if bottom is None:
        return None
    while mean.get(bottom + 1, np.inf) < mean[bottom]:
        bottom += 1
    if not resampling.estimate(curve[bottom]).high < 0:
        return None
    rises = (resampling.estimate(curve[k] - curve[bottom]) for k in curve if k > bottom)
    return Dip(bottom, any(rise.low > 0 and rise.value > -_SMALLEST_RISE * mean[bottom] for rise in rises))
