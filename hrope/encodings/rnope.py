"""RNoPE (Yang et al. 2025), the pattern of layers in Command A and Llama 4."""

import torch
from torch import Tensor

from hrope.encodings.common import check_setting
from hrope.encodings.interface import Coords, Shape
from hrope.encodings.rope import Rope


class Rnope(Rope):
    """Most layers have RoPE in a sliding `window`, by default half the context. Each fourth layer is global.

    A global layer sees all earlier tokens and has no position signal. Its queries grow by `attention_scale` times the
    logarithm of how many windows lie before them. In a model of under four layers, the last layer is global.
    """

    def __init__(
        self, shape: Shape, window: int | None = None, base: float = 10_000, attention_scale: float = 0.1
    ) -> None:
        check_setting("base", base, 1, 1e12)
        super().__init__(shape, base)
        if shape.layers < 2:
            raise ValueError("it needs model.layers=2 or more, for a layer of each kind")
        self.window = shape.context // 2 if window is None else window
        check_setting("window", self.window, 1, 2**20, whole=True)
        check_setting("attention_scale", attention_scale, 0, 10)
        self.attention_scale = attention_scale
        self.is_global = (shape.layer + 1) % min(4, shape.layers) == 0

    def rotate(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> tuple[Tensor, Tensor]:
        if not self.is_global:
            return super().rotate(q, k, x, coords)
        windows_before = torch.arange(1, q.shape[2] + 1, device=q.device) // self.window
        scales = 1 + self.attention_scale * windows_before.log1p()
        return (q * scales[:, None]).to(q.dtype), k

    def mask(self, coords: Coords) -> Tensor | None:
        """The window counts tokens and not coordinates, so interpolation does not widen it."""
        if self.is_global:
            return None
        time = coords["token"].shape[1]
        return coords["token"].new_ones(1, time, time, dtype=torch.bool).triu(1 - self.window)

    def frequencies(self) -> dict[str, Tensor]:
        return {} if self.is_global else super().frequencies()
