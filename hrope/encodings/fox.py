"""The Forgetting Transformer's attention, FoX (Lin et al. 2025)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from hrope.encodings.common import check_setting, widened
from hrope.encodings.interface import INIT_STD, Coords, Encoding, Shape


class Fox(Encoding):
    """Each head has a forget gate at every token, which scales down the attention to all earlier tokens.

    `gate_bias` is the initial bias of the gates. At 0 a token halves the weight of those before it.
    """

    axes: tuple[str, ...] = ()

    def __init__(self, shape: Shape, gate_bias: float = 0.0) -> None:
        super().__init__(shape)
        check_setting("gate_bias", gate_bias, -20, 20)
        self.gate = nn.Linear(shape.width, shape.heads)
        nn.init.normal_(self.gate.weight, std=INIT_STD)
        nn.init.constant_(self.gate.bias, gate_bias)

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        log_gates = logsigmoid(widened(self.gate(x))).mT
        # Each key gets the sum of the gates after it, a difference of two running sums. Late in a long window that
        # difference loses digits, so the running sum of what each step has rounded away is added back.
        total = log_gates.cumsum(-1)
        lost = (log_gates - total.diff(prepend=torch.zeros_like(total[..., :1]))).detach().cumsum(-1)
        between = (total[..., :, None] - total[..., None, :]).add_(lost[..., :, None]).sub_(lost[..., None, :])
        return super().logits(q, k, x, coords) + between
