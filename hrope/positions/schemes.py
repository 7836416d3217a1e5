"""The position schemes. Each acts on the embeddings, on queries and keys, or on the attention logits."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from data_modules.settings import TOKEN_COLUMN
from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.positions.rotary import HierarchicalRotary, Rotation, frequency_ladder

INIT_STD = 0.02


class PositionScheme(nn.Module):
    """No position signal at all. Subclasses add theirs. coords: [batch, time, axes]"""

    def embedding(self, coords: Tensor) -> Tensor | None:
        """[batch, time, width], added to the token embeddings."""
        return None

    def rotation(self, coords: Tensor) -> Rotation | None:
        return None

    def bias(self, query_coords: Tensor, key_coords: Tensor) -> Tensor | None:
        """[batch, heads, queries, keys], added to the attention logits."""
        return None

    def frequencies(self) -> dict[str, Tensor]:
        """The rotary frequencies of each axis that has some."""
        return {}


class Rotary(PositionScheme):
    def __init__(self, settings: ModelSettings, auto_bases: Mapping[str, float]) -> None:
        super().__init__()
        self.settings = settings
        axes = settings.axes.items()
        self.rotary = HierarchicalRotary(
            settings.rotary_dim,
            settings.planes,
            bases=[auto_bases[name] if axis.base == "auto" else axis.base for name, axis in axes],
            tops=[axis.top if settings.sees(name) else 0.0 for name, axis in axes],
            learnable=[axis.learnable and settings.sees(name) for name, axis in axes],
        )

    def rotation(self, coords: Tensor) -> Rotation:
        return self.rotary.rotation(coords)

    def frequencies(self) -> dict[str, Tensor]:
        planes = self.settings.planes
        blocks = self.rotary.frequencies()[: sum(planes)].detach().split(planes)
        return {name: block for name, block in zip(self.settings.axes, blocks, strict=True) if self.settings.sees(name)}


class Learned(PositionScheme):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(settings.context, settings.width))

    def embedding(self, coords: Tensor) -> Tensor:
        """A fractional position lies on the line between its two neighbours."""
        position, last = coords[..., TOKEN_COLUMN], len(self.table) - 1
        if not (self.training or torch.compiler.is_compiling()) and not 0 <= position.min() <= position.max() <= last:
            raise HropeError(
                f"A learned table has the positions 0 to {last}, but was asked for {position.min().item():g} to "
                f"{position.max().item():g}. Shorten the text, or scale the coordinates down to interpolate."
            )
        below = nn.functional.embedding(position.long(), self.table)
        if not position.is_floating_point():
            return below
        above = nn.functional.embedding(position.ceil().long(), self.table)
        return torch.lerp(below, above, position.frac().unsqueeze(-1).to(below.dtype))


class Sinusoidal(PositionScheme):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.ladder = frequency_ladder(settings.width // 2, 10_000, 1).tolist()  # no buffer: .to() would round it

    def embedding(self, coords: Tensor) -> Tensor:
        positions = coords[..., TOKEN_COLUMN, None].float()
        angles = positions * positions.new_tensor(self.ladder)
        # At amplitude 1 the table would drown token embeddings of our initial size.
        return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2) * (INIT_STD * math.sqrt(2))


class Alibi(PositionScheme):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        # For a number of heads that is no power of two, the slopes of twice as many fill the gaps.
        whole = 2 ** int(math.log2(settings.heads))
        self.slopes = [2 ** (-8 * (head + 1) / whole) for head in range(whole)]
        self.slopes += [2 ** (-4 * (2 * head + 1) / whole) for head in range(settings.heads - whole)]

    def bias(self, query_coords: Tensor, key_coords: Tensor) -> Tensor:
        distance = query_coords[:, None, :, None, TOKEN_COLUMN] - key_coords[:, None, None, :, TOKEN_COLUMN]
        return -torch.tensor(self.slopes, dtype=torch.float32, device=distance.device)[:, None, None] * distance.float()


def build_scheme(settings: ModelSettings, auto_bases: Mapping[str, float]) -> PositionScheme:
    if settings.scheme == "rotary":
        return Rotary(settings, auto_bases)
    if settings.scheme == "none":
        return PositionScheme()
    return {"learned": Learned, "sinusoidal": Sinusoidal, "alibi": Alibi}[settings.scheme](settings)


def unwrapped_base(planes: int, top: float, span: int) -> float:
    """The smallest base, from 2 up, at which the slowest plane makes half a turn at most over `span`."""
    return max(2.0, (top * span / math.pi) ** (planes / max(planes - 1, 1)))
