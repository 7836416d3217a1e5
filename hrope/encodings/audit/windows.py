"""Synthetic inputs for an encoding, of the kind that training feeds it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hrope.encodings.interface import Coords, Shape

SHORT = 24  # the tokens of the windows that are cut after every token
BOUNDARY_RATES = (0.3, 0.05, 0.6, 0.0, 0.15, 1.0)  # the examples of a batch take these in turn


@dataclass(frozen=True, eq=False)
class Windows:
    """A batch of windows. Each axis but `token` is stored as its steps, which are 1 where a new segment starts."""

    q: Tensor
    k: Tensor
    x: Tensor
    steps: dict[str, Tensor]

    @classmethod
    def draw(cls, shape: Shape, axes: Sequence[str], batch: int, time: int, seed: int = 0) -> "Windows":
        generator = torch.Generator().manual_seed(seed)
        # The model's queries and keys are transposed too, so a `view` that fails there fails here.
        q, k = torch.randn(2, batch, time, shape.heads, shape.head_dim, generator=generator).transpose(2, 3)
        x = torch.randn(batch, time, shape.width, generator=generator)
        rates = torch.tensor(BOUNDARY_RATES).repeat(batch)[:batch, None]
        steps = {axis: torch.rand(batch, time, generator=generator) < rates for axis in axes if axis != "token"}
        return cls(q, k, x, steps)

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def time(self) -> int:
        return self.x.shape[1]

    def coords(self, axes: Sequence[str]) -> Coords:
        counts = {axis: steps.cumsum(1) - steps[:, :1].long() for axis, steps in self.steps.items()}
        counts["token"] = torch.arange(self.time).repeat(self.batch, 1)
        return {axis: counts[axis] for axis in axes}

    def part(self, examples: slice, time: int) -> "Windows":
        """Return the first `time` tokens of some examples."""
        steps = {axis: steps[examples, :time] for axis, steps in self.steps.items()}
        return Windows(self.q[examples, :, :time], self.k[examples, :, :time], self.x[examples, :time], steps)

    def changed(self, kept: Tensor, inputs: Collection[str] | None = None, size: float = 3.0) -> "Windows":
        """Keep the first `kept[example]` tokens, and change the given inputs (by default all) of the other tokens.

        The new values are larger and off centre, so that they also move a maximum, a rank or the sign of a mean.
        """
        later = torch.arange(self.time) >= kept[:, None]
        offset = 1.0 - 2.0 * (kept % 2)[:, None, None]

        def change(name: str, values: Tensor, where: Tensor, offset: Tensor) -> Tensor:
            if inputs is not None and name not in inputs:
                return values
            return values * torch.where(where, -size, 1.0) + where * offset * size

        return Windows(
            change("q", self.q, later[:, None, :, None], offset[:, None]),
            change("k", self.k, later[:, None, :, None], offset[:, None]),
            change("x", self.x, later[:, :, None], offset),
            {axis: steps ^ later if inputs is None or axis in inputs else steps for axis, steps in self.steps.items()},
        )


def causal_mask(time: int) -> Tensor:
    """Return [time, time], true on and below the diagonal."""
    return torch.ones(time, time, dtype=torch.bool).tril_()
