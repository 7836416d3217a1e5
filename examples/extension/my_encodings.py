"""An encoding of one's own: hrope-train encoding=my_encodings.ParagraphBias scale=quick corpus=python_stdlib"""

import torch
from torch import Tensor

from hrope.encodings import Coords, Rope, Shape


class ParagraphBias(Rope):
    """Ordinary RoPE, and each head learns how much to favour a key that lies so many paragraphs back."""

    axes = ("paragraph", "token")

    def __init__(self, shape: Shape, buckets: int = 8) -> None:
        super().__init__(shape)
        self.buckets = buckets
        self.table = torch.nn.Parameter(torch.zeros(buckets, shape.heads))

    def logits(self, q: Tensor, k: Tensor, x: Tensor, coords: Coords) -> Tensor:
        index = coords["paragraph"]
        paragraphs_back = (index.unsqueeze(2) - index.unsqueeze(1)).clamp(0, self.buckets - 1)
        return super().logits(q, k, x, coords) + self.table[paragraphs_back].permute(0, 3, 1, 2)
