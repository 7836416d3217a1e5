"""RoPE and FoX with PaTH's convolution, for the question in docs/leaderboard.md.

With `convolution=1` each has the same layers, but a token's branch sees that token alone.
"""

from torch import Tensor, nn
from torch.nn import functional

from hrope.encodings import Coords, Fox, Rope, Shape


class Branch(nn.Module):
    """What PaTH computes its vectors with: a map of rank 32, a causal convolution of each channel, and SiLU."""

    def __init__(self, shape: Shape, convolution: int) -> None:
        super().__init__()
        self.low_rank = nn.Sequential(nn.Linear(shape.width, 32, bias=False), nn.Linear(32, shape.width, bias=False))
        self.convolution = nn.Conv1d(shape.width, shape.width, convolution, groups=shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(self.low_rank(x).mT, (self.convolution.kernel_size[0] - 1, 0))
        return functional.silu(self.convolution(padded)).mT


def _as_keys(branch: Tensor, k: Tensor) -> Tensor:
    return branch.unflatten(-1, (k.shape[1], -1)).transpose(1, 2)


class ConvRope(Rope):
    """RoPE has no part that depends on the input, so the branch is added to its keys before they are rotated."""

    def __init__(self, shape: Shape, convolution: int = 3) -> None:
        super().__init__(shape)
        self.branch = Branch(shape, convolution)

    def rotate(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> tuple[Tensor, Tensor]:
        return super().rotate(q, k + _as_keys(self.branch(x), k), x, coords)


class ConvFox(Fox):
    """The branch is added to the keys, as in `ConvRope`, and to the input of the forget gates."""

    def __init__(self, shape: Shape, convolution: int = 3) -> None:
        super().__init__(shape)
        self.branch = Branch(shape, convolution)

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        branch = self.branch(x)
        return super().logits(q, k + _as_keys(branch, k), x + branch, coords)
