"""The audit of a position encoding: it must be causal, keep examples apart, and keep to the interface.

`passes.py` runs an encoding, and `faults.py` finds its faults. This file reports on an encoding that has none.
"""

import math
import timeit
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from hrope.audit.faults import ROUNDING, difference, isolated, require_sound, with_moved_weights
from hrope.audit.passes import MAX_LOGITS, SHORT, Fault, Setup, trained
from hrope.core.errors import HropeError
from hrope.encodings import Encoding, Rope, Shape
from hrope.encodings.build import Maker, check_class
from hrope.model.attention import attend, attention_weights, mask_later_keys, prepare

PUBLISHED_SHAPE = Shape(layer=0, layers=8, heads=8, head_dim=64, width=512, context=1024)


@dataclass(frozen=True)
class Cost:
    """The cost of one layer's attention on one window, on the CPU."""

    seconds: float  # forward and backward, the fastest of three runs
    saved_bytes: int  # the activations that are kept for the backward pass
    bf16_error: float | str  # the largest change of an attention weight under autocast, or why it could not run


@dataclass(frozen=True)
class Report:
    """The audit of an encoding that has no fault."""

    name: str
    shape: Shape
    parameters: int  # in all layers
    without_gradient: dict[str, list[int]]  # the layers in which a parameter gets none
    shift_invariant: dict[str, bool]  # by axis: whether a constant added to it changes neither logits nor embedding
    tokens: int  # in the window on which the costs were measured
    cost: Cost
    rope_cost: Cost

    def __repr__(self) -> str:
        shape = self.shape
        own = self.cost
        rope = self.rope_cost
        idle = [f"{name} (layer {', '.join(map(str, layers))})" for name, layers in self.without_gradient.items()]
        shifts = [f"{axis}: {'yes' if invariant else 'no'}" for axis, invariant in self.shift_invariant.items()]
        error = own.bf16_error if isinstance(own.bf16_error, str) else f"{own.bf16_error:.1e}"
        return (
            f"{self.name}: no fault found in {shape.layers} layers with {shape.heads} heads of {shape.head_dim} "
            f"channels and a context of {shape.context:,}.\n"
            f"  Parameters            {self.parameters:,}\n"
            f"  Without a gradient    {'; '.join(idle) or 'none'}\n"
            f"  Invariant to a shift  {', '.join(shifts) or 'it reads no axis'}\n"
            f"  Error in bf16         {error} (RoPE {rope.bf16_error:.1e}), the largest in an attention weight\n"
            f"  Time                  {own.seconds * 1e3:.1f} ms (RoPE {rope.seconds * 1e3:.1f} ms), "
            "forward and backward\n"
            f"  Memory                {own.saved_bytes / 1e6:.1f} MB (RoPE {rope.saved_bytes / 1e6:.1f} MB) "
            "of activations\n"
            f"The last three are for one layer's attention on one window of {self.tokens:,} tokens, on the CPU."
        )


def check_encoding(cls: type[Encoding], /, shape: Shape = PUBLISHED_SHAPE, **kwargs: Any) -> Report:
    """Audit a subclass of `Encoding`, built as `cls(shape, **kwargs)` for each layer. A fault raises HropeError.

    The default shape is that of `scale=paper`. The report also gives the encoding's cost beside RoPE's.

    >>> small = hrope.encodings.Shape(layer=0, layers=2, heads=2, head_dim=8, width=16, context=16)
    >>> hrope.check_encoding(hrope.encodings.Rope, small, base=500).shift_invariant
    {'token': True}
    """
    check_class(cls, "check_encoding")
    if not isinstance(shape, Shape):
        raise HropeError(f"shape must be a hrope.encodings.Shape, not {shape!r}. Give other arguments by name.")
    return audit(lambda layer: cls(layer, **kwargs), shape, cls.__name__)


@isolated()
def audit(make: Maker, shape: Shape, name: str) -> Report:
    """Raise an HropeError on any fault of the encoding that `make` builds, and otherwise return its report."""
    setups = require_sound(make, shape, name, exhaustive=True)
    tokens = min(shape.context, math.isqrt(MAX_LOGITS // shape.heads))
    without_gradient: dict[str, list[int]] = {}
    is_invariant: dict[str, bool] = {}
    for layer, setup in enumerate(setups):
        for parameter in _without_gradient(setup, tokens):
            without_gradient.setdefault(parameter, []).append(layer)
        for axis in sorted(setup.encoding.axes):
            for each in setup.for_each_output():
                is_invariant[axis] = is_invariant.get(axis, True) and _is_invariant(each, axis)
    parameters = sum(weight.numel() for setup in setups for weight in setup.encoding.parameters())
    cost = _cost(setups[0], tokens)
    rope_cost = _cost(Setup(Rope, shape), tokens)
    return Report(name, shape, parameters, without_gradient, is_invariant, tokens, cost, rope_cost)


def _without_gradient(setup: Setup, tokens: int) -> list[str]:
    """Name the parameters that get no gradient. One that merely waits for another to leave zero is not listed."""
    names = list(trained(setup.encoding))
    # A pass on a long window is costly, so it comes last, and only if some parameter is left.
    for weights, batch, time in (("initial", 6, SHORT), ("nudged", 6, SHORT), ("nudged", 1, tokens)):
        for each in replace(setup, weights=weights).for_each_output():
            with suppress(Fault):
                gradients = each.gradients(setup.draw(batch, time), time) if names else {}
                names = [name for name in names if not gradients[name].any()]
    return [name.removeprefix("the parameter ") for name in names]


def _is_invariant(setup: Setup, axis: str) -> bool:
    """Whether a constant that is added to one coordinate leaves the output as it is."""
    inputs = setup.draw(6, SHORT)[:, : max(setup.shape.context - 3, 1)]
    shifted = replace(inputs, coords=inputs.coords | {axis: inputs.coords[axis] + 3})
    setup = replace(setup.in_evaluation(), stateful=True)
    try:
        # A table that starts at zero is invariant to anything, so other weights are tried too.
        return all(
            difference(each, each.run(inputs).output, each.run(shifted).output) <= ROUNDING
            for each in (setup, with_moved_weights(setup, inputs))
        )
    except Fault:
        return False


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Counts the memory that autograd keeps for the backward pass, inside a `with` block."""

    def __init__(self) -> None:
        super().__init__(self.keep, self.keep)
        self._storages: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

    def keep(self, tensor: Tensor) -> Tensor:
        """Count the memory of a tensor, once however many tensors share it."""
        self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())


def _cost(setup: Setup, tokens: int) -> Cost:
    """Measure the model's own attention under the encoding."""
    inputs = setup.draw(1, tokens)
    for values in inputs.activations.values():
        values.requires_grad_()

    def run_attention() -> Tensor:
        q, k, x, coords = inputs.arguments()
        return cast(Tensor, attend(q, k, k.clone(), x, prepare(setup.encoding, coords)))

    saved = SavedTensors()
    with saved:
        run_attention()
    seconds = min(timeit.repeat(lambda: run_attention().sum().backward(), repeat=3, number=1))
    error: float | str
    try:
        outputs = [replace(setup.in_evaluation(), autocast=each).run(inputs).output for each in (False, True)]
        exact, rounded = (attention_weights(mask_later_keys(output.float())) for output in outputs)
        error = float((exact - rounded).abs().max())
    except Fault as fault:
        error = f"it cannot run, because `{fault.method}` {fault.what}"
    return Cost(seconds, saved.nbytes(), error)
