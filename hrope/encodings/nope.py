"""No position encoding at all."""

from hrope.encodings.interface import UNROTATED, Encoding


class Nope(Encoding):
    """The model has no position signal but the causal mask."""

    axes: tuple[str, ...] = ()
    shared = True

    def channel_axes(self) -> list[str]:
        return [UNROTATED] * self.shape.head_dim
