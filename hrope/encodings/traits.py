"""Find out by trial which inputs an encoding takes beyond those of training, so that it need not declare them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hrope.encodings.build import Maker
from hrope.encodings.extension import rotary_of
from hrope.encodings.interface import Coords, Encoding, Shape

_LENGTH = 16


@dataclass(frozen=True)
class Traits:
    """What the analyses need to know of a model's position encoding."""

    rotary_axes: tuple[str, ...] = ()  # the axes that have rotary frequencies
    continuous_axes: tuple[str, ...] = ()  # the axes whose coordinates may be fractions, which it does not round
    is_additive: bool = False  # whether it adds a vector for each token position to the embeddings
    position_limit: int | None = None  # how many positions it has, if they run out
    interpolates: bool = True  # whether it takes a longer text once the continuous axes are shrunk
    is_scalable: bool = False  # whether NTK-aware scaling and YaRN can change its frequencies


@torch.no_grad()
def find_traits(make: Maker, shape: Shape) -> Traits:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoding = make(shape).eval()
        for weight in encoding.parameters():  # one that starts at zero would hide a coordinate
            weight.add_(torch.randn_like(weight), alpha=0.1)
        steps = torch.arange(min(_LENGTH, shape.context - 1))
        coords = {axis: (steps if axis == "token" else steps // 3)[None] for axis in encoding.axes}
        whole = _outputs(encoding, coords, len(steps))

        def is_continuous(axis: str) -> bool:
            shifted = _outputs(encoding, coords | {axis: coords[axis] + 0.01 * coords[axis]}, len(steps))
            return bool(whole and shifted) and not all(map(torch.equal, whole, shifted))

        far = {axis: values * 100 * shape.context for axis, values in coords.items()}
        continuous = tuple(filter(is_continuous, encoding.axes))
        is_unbounded = _outputs(encoding, far, len(steps)) and _takes_twice_its_context(make, shape, ())
        return Traits(
            rotary_axes=tuple(encoding.frequencies()),
            continuous_axes=continuous,
            is_additive=tuple(encoding.axes) == ("token",) and encoding.embed(coords) is not None,
            position_limit=None if is_unbounded else shape.context,
            interpolates=bool(continuous or not encoding.axes) and _takes_twice_its_context(make, shape, continuous),
            is_scalable=rotary_of(encoding) is not None,
        )


def _takes_twice_its_context(make: Maker, shape: Shape, shrunk_axes: tuple[str, ...]) -> bool:
    """A short context keeps this trial cheap."""
    try:
        encoding, steps = make(replace(shape, context=_LENGTH)).eval(), torch.arange(2 * _LENGTH - 1)[None]
    except Exception:  # it needs its own context, so it may well have no more
        return False
    coords = {axis: steps / 2 if axis in shrunk_axes else steps for axis in encoding.axes}
    return bool(_outputs(encoding, coords, steps.shape[1]))


def _outputs(encoding: Encoding, coords: Coords, length: int) -> list[Tensor]:
    """Its causal logits and any embedding, for fixed queries and keys. There are none if it raises."""
    shape, generator = encoding.shape, torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, shape.heads, length, shape.head_dim, generator=generator)
    x = torch.randn(1, length, shape.width, generator=generator)
    try:
        embedded = encoding.embed(coords)
        logits = encoding.logits(*encoding.rotate(q, k, x, coords), x, coords).tril()
    except Exception:  # a user's code may fail in any way
        return []
    return [logits] if embedded is None else [logits, embedded]
