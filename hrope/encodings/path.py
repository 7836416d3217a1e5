"""Position encoding by accumulated Householder transformations, PaTH (Yang et al. 2025)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hrope.encodings.common import check_setting, widened
from hrope.encodings.interface import Coords, Encoding, Shape

_BLOCK = 64  # tokens in one triangular solve; with one solve for the window, the cost would be cubic in its length


class Path(Encoding):
    """Every token transforms the keys before it by `I - beta w w^T`, with `beta` and `w` computed from its input.

    `w` comes from a linear map of rank `rank` and a causal convolution over `convolution` tokens. With
    `convolution=1` it depends on its own token alone.
    """

    axes: tuple[str, ...] = ()

    def __init__(self, shape: Shape, rank: int = 32, convolution: int = 3) -> None:
        super().__init__(shape)
        check_setting("rank", rank, 1, 4096, whole=True)
        check_setting("convolution", convolution, 1, 64, whole=True)
        channels = shape.heads * shape.head_dim
        self.down = nn.Linear(shape.width, rank, bias=False)
        self.up = nn.Linear(rank, channels, bias=False)
        self.convolution = nn.Conv1d(channels, channels, convolution, groups=channels, bias=False)
        self.beta = nn.Linear(shape.width, shape.heads)

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        padded = functional.pad(self.up(self.down(x)).mT, (self.convolution.kernel_size[0] - 1, 0))
        w = functional.silu(widened(self.convolution(padded))).unflatten(1, (self.shape.heads, -1)).mT
        beta = 2 * widened(self.beta(x)).sigmoid().mT[..., None]
        with torch.autocast(q.device.type, enabled=False):
            q = widened(q) / math.sqrt(self.shape.head_dim)
            return _transformed_products(q, widened(k), functional.normalize(w, dim=-1), beta)


def _transformed_products(q: Tensor, k: Tensor, w: Tensor, beta: Tensor) -> Tensor:
    """Return the product of each query `i` with each key `j`, after the tokens `j + 1` to `i` have transformed it."""
    time = q.shape[-2]
    keys = k[..., :0, :]  # those of the earlier blocks, transformed by all the tokens so far
    rows = []
    for block_q, block_k, block_w, block_beta in zip(*(t.split(_BLOCK, dim=-2) for t in (q, k, w, beta)), strict=True):
        # Token t takes (taken[t] . key) * w[t] from a key before the block, and removed[t, j] * w[t] from the block's
        # own key j. Both depend on what the tokens before it took, hence the triangular system.
        scaled = block_beta * block_w
        size = block_w.shape[-2]
        overlaps = (scaled @ block_w.mT).tril(-1) + torch.eye(size, device=w.device)
        alone = torch.cat((scaled, (scaled @ block_k.mT).tril(-1)), dim=-1)
        taken, removed = torch.linalg.solve_triangular(overlaps, alone, upper=False).split((w.shape[-1], size), dim=-1)
        along = (block_q @ block_w.mT).tril()
        later = q.new_zeros(*along.shape[:-1], time - keys.shape[-2] - size)
        earlier = (block_q - along @ taken) @ keys.mT
        own = block_q @ block_k.mT - along @ removed
        rows.append(torch.cat((earlier, own, later), dim=-1))
        keys = torch.cat((keys - keys @ (taken.mT @ block_w), block_k - removed.mT @ block_w), dim=-2)
    return torch.cat(rows, dim=-2)
