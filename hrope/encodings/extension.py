"""Stretch a trained rotary encoding over a longer text: NTK-aware scaling, and YaRN (Peng et al. 2023)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from hrope.encodings.interface import Encoding
from hrope.positions.rotary import HierarchicalRotary

Scaling = Literal["ntk", "yarn"]
_FAST_TURNS, _SLOW_TURNS = 32, 1  # over the trained span. YaRN keeps faster pairs as they are, and slows slower ones


def scaled_frequencies(frequencies: Tensor, scaling: Scaling, factor: float, span: float) -> Tensor:
    """One axis's frequencies, fastest first, for `factor` times the `span` of coordinates that was trained on.

    Both methods leave the fastest pairs of channels alone, and slow the slowest by the whole factor.
    """
    count, index = len(frequencies), torch.arange(len(frequencies)).to(frequencies)
    fastest, slowest = frequencies[[0, -1]].tolist()
    if not fastest > slowest:
        return frequencies / factor
    if scaling == "ntk":
        return frequencies / factor ** (index / (count - 1))

    def pair_with(turns: int) -> float:
        return (count - 1) * math.log(fastest * span / (2 * math.pi * turns)) / math.log(fastest / slowest)

    first, last = max(0, math.floor(pair_with(_FAST_TURNS))), min(math.ceil(pair_with(_SLOW_TURNS)), 2 * count - 1)
    return frequencies.lerp(frequencies / factor, ((index - first) / max(last - first, 1e-3)).clamp(0, 1))


def rotary_of(encoding: Encoding) -> HierarchicalRotary | None:
    """The module whose frequencies can be scaled: an encoding's only one, whose blocks are its `frequencies()`."""
    rotaries = [module for module in encoding.modules() if isinstance(module, HierarchicalRotary)]
    return rotaries[0] if len(rotaries) == 1 and _pairs_by_axis(encoding, rotaries[0]) else None


def _pairs_by_axis(encoding: Encoding, rotary: HierarchicalRotary) -> dict[str, slice]:
    """Where each axis's pairs lie. The axes come in the order of the blocks that rotate."""
    frequencies, ends = encoding.frequencies(), torch.tensor(rotary.planes).cumsum(0).tolist()
    blocks = [slice(end - size, end) for end, size in zip(ends, rotary.planes, strict=True)]
    blocks = [block for block in blocks if rotary.fixed_frequencies[block].any()]
    fits = [block.stop - block.start for block in blocks] == list(map(len, frequencies.values()))
    return dict(zip(frequencies, blocks, strict=True)) if fits else {}


@contextmanager
def extended(
    encodings: Iterable[Encoding], scaling: Scaling, factor: float, spans: Mapping[str, float]
) -> Iterator[None]:
    """Scale the axes in `spans` while this is entered. YaRN also lengthens their pairs, which sharpens attention."""
    originals = {rotary: (rotary.fixed_frequencies, each) for each in encodings if (rotary := rotary_of(each))}
    try:
        for rotary, (fixed, encoding) in originals.items():
            frequencies, scaled, lengths = rotary.frequencies().detach(), fixed.clone(), torch.ones_like(fixed)
            for axis, pairs in _pairs_by_axis(encoding, rotary).items():
                if axis in spans:
                    scaled[pairs] *= (
                        scaled_frequencies(frequencies[pairs], scaling, factor, spans[axis]) / frequencies[pairs]
                    )
                    lengths[pairs] = 1 + 0.1 * math.log(factor) * (scaling == "yarn")
            rotary.fixed_frequencies, rotary.lengths = scaled, lengths
        yield
    finally:
        for rotary, (fixed, _) in originals.items():
            rotary.fixed_frequencies, rotary.lengths = fixed, None
