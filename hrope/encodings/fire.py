"""Functional interpolation for relative positions, FIRE (Li et al. 2024)."""

import torch
from torch import Tensor, nn

from hrope.encodings.common import causal_distance, check_setting, look_up, widened
from hrope.encodings.interface import Coords, Encoding, Shape


class Fire(Encoding):
    """Adds a bias that a small MLP computes from the log distance, as a share of the query's log position.

    The logarithm is ln(1 + |c t|), and a position below the threshold counts as the threshold. Both `c` and the
    threshold are learned, and the arguments give their initial values.
    """

    def __init__(self, shape: Shape, hidden: int = 32, c: float = 0.1, threshold: float = 512) -> None:
        super().__init__(shape)
        check_setting("hidden", hidden, 1, 4096, whole=True)
        check_setting("c", c, 1e-6, 1e6)
        check_setting("threshold", threshold, 1, 1e9)
        self.initial_threshold = threshold
        self.c = nn.Parameter(torch.tensor(float(c)))
        self.threshold_factor = nn.Parameter(torch.tensor(1.0))
        self.mlp_in = nn.Linear(1, hidden)
        self.mlp_out = nn.Linear(hidden, shape.heads, bias=False)  # the softmax would cancel a bias

    def bias(self, coords: Coords) -> Tensor:
        position = coords["token"]
        c = widened(self.c).abs()
        threshold = widened(self.threshold_factor).abs() * self.initial_threshold
        reach = (c * torch.maximum(widened(position), threshold)).log1p() + 1e-6
        return self._mlp((c * causal_distance(position)).log1p() / reach[:, :, None])

    def _mlp(self, inputs: Tensor) -> Tensor:
        """Apply the MLP to [batch, time, time] without storing a hidden layer for every pair of tokens.

        A ReLU network of one input is linear between the points at which its units switch on or off.
        """
        weight = widened(self.mlp_in.weight[:, 0])
        bias = widened(self.mlp_in.bias)
        switches, order = (-bias / weight).detach().nan_to_num().sort()
        has_switched = order.argsort() < torch.arange(len(order) + 1, device=order.device)[:, None]
        active = widened(self.mlp_out.weight)[:, None] * (has_switched == (weight >= 0))  # [heads, pieces, hidden]
        slopes = (active * weight).sum(-1)
        intercepts = (active * bias).sum(-1)
        piece = torch.bucketize(inputs.detach(), switches)
        return look_up(slopes, piece) * inputs[:, None] + look_up(intercepts, piece)
