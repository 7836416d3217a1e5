"""T5's relative position bias (Raffel et al. 2020)."""

import math

import torch
from torch import Tensor, nn

from hrope.encodings.common import causal_distance, check_setting, look_up, widened
from hrope.encodings.interface import Coords, Encoding, Shape


class T5(Encoding):
    """Adds a learned bias for each head and bucket of distances. All layers share one table.

    Half of the buckets hold one distance each. The others widen logarithmically up to `max_distance`, and the last
    one also holds every distance beyond that.

    The table is multiplied by `scale`. AdamW moves a weight by about the learning rate in a step, so at a scale of 1
    a short run cannot learn a bias of more than a nat or two.
    """

    shared = True

    def __init__(self, shape: Shape, buckets: int = 32, max_distance: int = 128, scale: float = 1) -> None:
        super().__init__(shape)
        check_setting("buckets", buckets, 2, 4096, whole=True)
        check_setting("max_distance", max_distance, buckets // 2 + 1, 1e9, whole=True)
        check_setting("scale", scale, 0.001, 1000)
        self.scale = scale
        self.buckets = buckets
        self.max_distance = max_distance
        self.table = nn.Parameter(torch.empty(shape.heads, buckets).normal_(std=shape.width**-0.5 / scale))

    def bias(self, coords: Coords) -> Tensor:
        distance = causal_distance(coords["token"])
        exact = self.buckets // 2
        share = (distance.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        bucket = distance.clamp(max=exact).long() + (share * (self.buckets - exact)).long()
        return look_up(self.scale * widened(self.table), bucket.clamp(max=self.buckets - 1))
