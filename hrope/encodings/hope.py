"""HoPE, which is RoPE without the frequencies that make less than a full turn in training."""

import math

from hrope.encodings.common import check_setting
from hrope.encodings.interface import Shape
from hrope.encodings.p_rope import PRope
from hrope.encodings.rotary import frequency_ladder


class Hope(PRope):
    """Leaves a pair of channels unrotated if its frequency is below 2 pi over the training context."""

    def __init__(self, shape: Shape, base: float = 10_000) -> None:
        check_setting("base", base, 1, 1e12)
        pairs = shape.head_dim // 2
        fast_pairs = int((frequency_ladder(pairs, base, 1) >= 2 * math.pi / shape.context).sum())
        # PRope rounds the number of pairs down, and rotates at least one.
        super().__init__(shape, min(1, (max(fast_pairs, 1) + 0.5) / pairs), base)
