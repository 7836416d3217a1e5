"""Batches with padding, as an exported model gets them.

An encoding may count the tokens of its window, or carry a state along them, so it must see no padding before a real
token. The residual stream keeps the caller's columns. Only what an encoding reads is packed, and what the encoding
returns is unpacked again.
"""

import torch
from torch import Tensor


class Padding:
    """Moves values between the caller's columns and a packed window, in which each row begins with its real tokens.

    The rest of a packed row repeats its last real token, which every encoding can take.
    """

    def __init__(self, real: Tensor) -> None:
        """`real` is [batch, columns], and false at padding."""
        self.places = (real.cumsum(dim=1) - 1).clamp(min=0)  # of each column's token in the packed window
        last = self.places[:, -1:]
        window = torch.arange(int(last.max()) + 1, device=real.device).minimum(last)
        self.columns = (~real).argsort(dim=1, stable=True).gather(1, window)  # of each token of the packed window

    def pack(self, values: Tensor) -> Tensor:
        """Pack `values` [batch, ..., time, channels]. Beside a KV cache they are those of the last columns alone.

        The places of the cached tokens then get a filler, which `unpack` leaves out again.
        """
        cached = self.places.shape[1] - values.shape[-2]
        return _take(values, (self.columns - cached).clamp(min=0))

    def unpack(self, values: Tensor, time: int = 0) -> Tensor:
        """Return packed `values` for the last `time` columns, or 0 for all. Padding gets a real token's values."""
        return _take(values, self.places[:, -time:])

    def unpack_pairs(self, values: Tensor | None, time: int) -> Tensor | None:
        """Unpack [batch, heads, queries, keys], for the queries of the last `time` columns and for all keys."""
        return None if values is None else self.unpack(self.unpack(values, time).mT).mT


def _take(values: Tensor, index: Tensor) -> Tensor:
    """Pick each row's tokens from `values` [batch or 1, ..., time, channels], by `index` [batch, picked]."""
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values.movedim(-2, 1)[rows, index].movedim(1, -2)
