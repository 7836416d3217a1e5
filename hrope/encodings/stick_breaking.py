"""Stick-breaking attention (Tan et al. 2025)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from hrope.encodings.common import widened
from hrope.encodings.interface import Coords, Encoding


class StickBreaking(Encoding):
    """From the nearest key backwards, each key takes the share sigmoid(logit) of the attention that is left.

    What no key takes goes to the query's own token. The weights thus sum to 1, so `logits` returns their logarithms
    and the softmax gives them back.
    """

    axes: tuple[str, ...] = ()

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        content = widened(super().logits(q, k, x, coords))
        # The log of the attention that is left once each key, and all keys after it, have taken their shares.
        left = logsigmoid(-content).tril(-1).flip(-1).cumsum(-1).flip(-1)
        # A key takes exp(logit) times as much as it leaves.
        return (content + left).diagonal_scatter(left[..., 0], dim1=-2, dim2=-1)
