"""Find out by trial which inputs an encoding takes beyond those of training, so that it need not declare them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hrope.core.errors import HropeError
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
    position_limit: int | None = None  # how many positions a pretrained model has
    indexes_a_table: bool = False  # whether a long text may make it index out of bounds
    interpolates: bool = True  # whether a longer text can be fitted to it by shrinking the continuous axes
    is_scalable: bool = False  # whether NTK-aware scaling and YaRN can change its frequencies


@torch.no_grad()
def find_traits(make: Maker, shape: Shape) -> Traits:
    """A trait of any layer is the model's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        first = make(shape).eval()
        encodings = [
            first,
            *(make(replace(shape, layer=n)).eval() for n in range(1, 1 if first.shared else shape.layers)),
        ]
        for weight in (weight for encoding in encodings for weight in encoding.parameters()):
            weight.add_(torch.randn_like(weight), alpha=0.1)  # one that starts at zero would hide a coordinate
        axes = dict.fromkeys(axis for encoding in encodings for axis in encoding.axes)
        steps = torch.arange(min(_LENGTH, shape.context - 1))[None]
        coords = {axis: steps if axis == "token" else steps // 3 for axis in axes}

        def outputs(coords: Coords, length: int = steps.shape[1]) -> list[Tensor]:
            return [output for encoding in encodings for output in _outputs(encoding, coords, length)]

        def is_continuous(axis: str) -> bool:
            try:
                return not all(map(torch.equal, outputs(coords), outputs(coords | {axis: 1.01 * coords[axis]})))
            except Exception:  # a user's code may fail in any way
                return False

        def indexes_a_table() -> bool:
            try:
                outputs({axis: values * 100 * shape.context for axis, values in coords.items()})
                longer = torch.arange(2 * _LENGTH)[None]  # a short context keeps this trial cheap
                _outputs(make(replace(shape, context=_LENGTH)).eval(), dict.fromkeys(axes, longer), 2 * _LENGTH)
            except Exception as error:
                return not isinstance(error, HropeError)  # which comes from a check before the lookup
            return False

        continuous = tuple(filter(is_continuous, axes))
        return Traits(
            rotary_axes=tuple(dict.fromkeys(axis for encoding in encodings for axis in encoding.frequencies())),
            continuous_axes=continuous,
            is_additive=tuple(first.axes) == ("token",) and first.embed(coords) is not None,
            indexes_a_table=indexes_a_table(),
            interpolates=bool(continuous or not axes),
            is_scalable=any(rotary_of(encoding) is not None for encoding in encodings),
        )


def _outputs(encoding: Encoding, coords: Coords, length: int) -> list[Tensor]:
    """Its causal logits and any embedding, for fixed queries and keys."""
    shape, generator = encoding.shape, torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, shape.heads, length, shape.head_dim, generator=generator)
    x = torch.randn(1, length, shape.width, generator=generator)
    coords = {axis: coords[axis] for axis in encoding.axes}
    embedded = encoding.embed(coords)
    logits = encoding.logits(*encoding.rotate(q, k, x, coords), x, coords).tril()
    return [logits] if embedded is None else [logits, embedded]
