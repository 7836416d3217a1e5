"""RoPE without its lowest frequencies, p-RoPE (Barbero et al. 2025)."""

from hrope.encodings.common import check_setting
from hrope.encodings.interface import Shape
from hrope.encodings.rope import Rope
from hrope.encodings.rotary import HierarchicalRotary


class PRope(Rope):
    """Rotates the fastest share `p` of the pairs of channels as RoPE does, and leaves the others as they are."""

    shared = True

    def __init__(self, shape: Shape, p: float = 0.75, base: float = 10_000) -> None:
        super().__init__(shape)
        check_setting("p", p, 2 / shape.head_dim, 1)
        check_setting("base", base, 1, 1e12)
        pairs = max(1, int(p * shape.head_dim // 2))
        # A block spreads its base over its own pairs. This base gives them the frequencies that a whole head's have.
        self.rotary = HierarchicalRotary(shape.head_dim, [pairs], [base ** (2 * pairs / shape.head_dim)])
