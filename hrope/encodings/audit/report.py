"""What the audit measures about a sound encoding. None of it is a fault."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hrope.encodings.audit.calls import Fault
from hrope.encodings.audit.faults import isolated, training_gradients
from hrope.encodings.audit.probes import compare
from hrope.encodings.audit.trial import MAX_LOGITS, Maker, Trial
from hrope.encodings.audit.windows import SHORT, Windows, causal_mask
from hrope.encodings.interface import Shape, overrides
from hrope.encodings.rope import Rope


@dataclass(frozen=True)
class Cost:
    """One layer's attention on one window, on the CPU."""

    seconds: float  # forward and backward, the fastest of three runs
    saved_bytes: int  # the activations that are kept for the backward pass
    bf16_error: float | str  # the largest change of an attention weight under autocast, or why it could not run


@dataclass(frozen=True, repr=False)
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
        shape, ours, rope = self.shape, self.cost, self.rope_cost
        idle = [f"{name} (layer {', '.join(map(str, layers))})" for name, layers in self.without_gradient.items()]
        shifts = [f"{axis}: {'yes' if invariant else 'no'}" for axis, invariant in self.shift_invariant.items()]
        errors = [e if isinstance(e, str) else f"{e:.1e}" for e in (ours.bf16_error, rope.bf16_error)]
        rows = {
            "Parameters": f"{self.parameters:,}",
            "Without a gradient": "; ".join(idle) or "none",
            "Invariant to a shift": ", ".join(shifts) or "it reads no axis",
            "Error in bf16": f"{errors[0]} (RoPE {errors[1]}), the largest in an attention weight",
            "Time": f"{ours.seconds * 1e3:.1f} ms (RoPE {rope.seconds * 1e3:.1f} ms), forward and backward",
            "Memory": f"{ours.saved_bytes / 1e6:.1f} MB (RoPE {rope.saved_bytes / 1e6:.1f} MB) of activations",
        }
        return "\n".join(
            [
                f"{self.name}: no fault found in {shape.layers} layers with {shape.heads} heads of {shape.head_dim} "
                f"channels and a context of {shape.context:,}.",
                *(f"  {label:<22}{text}" for label, text in rows.items()),
                f"The last three are for one layer's attention on one window of {self.tokens:,} tokens, on the CPU.",
            ]
        )


def measure(make: Maker, shape: Shape, name: str) -> Report:
    with isolated():
        first = Trial(make, replace(shape, layer=0))
        trials = [Trial(make, replace(shape, layer=n)) for n in range(1 if first.encoding.shared else shape.layers)]
        tokens = min(shape.context, math.isqrt(MAX_LOGITS // shape.heads))
        axes = sorted({axis for trial in trials for axis in trial.encoding.axes})
        long, short = Windows.draw(shape, axes, 1, tokens), Windows.draw(shape, axes, 6, min(SHORT, shape.context))
        idle: dict[str, list[int]] = {}
        for trial in trials:
            for parameter in _without_gradient(trial, short, long):
                idle.setdefault(parameter, []).append(trial.shape.layer)
        return Report(
            name,
            shape,
            parameters=sum(p.numel() for trial in trials for p in trial.encoding.parameters()),
            without_gradient=idle,
            shift_invariant={axis: all(_invariant(trial, short, axis) for trial in trials) for axis in axes},
            tokens=tokens,
            cost=_cost(first, long),
            rope_cost=_cost(replace(first, make=Rope), long),
        )


def _without_gradient(trial: Trial, short: Windows, long: Windows) -> list[str]:
    """A parameter that merely waits for another to leave zero is not listed."""
    names = [name for name, parameter in trial.encoding.named_parameters() if parameter.requires_grad]
    nudged = replace(trial, weights="nudged")
    for variant, windows in ((trial, short), (nudged, short), (nudged, long)):
        with suppress(Fault):
            found = training_gradients(variant, windows) if names else {}
            reached = {leaf.partition(":the parameter ")[2] for leaf, values in found.items() if values.any()}
            names = [name for name in names if name not in reached]
    return names


def _invariant(trial: Trial, windows: Windows, axis: str) -> bool:
    windows = windows.part(slice(None), max(min(windows.time, trial.shape.context - 3), 1))
    for weights in ("initial", "positive"):  # a table that starts at zero is invariant to anything
        variant = replace(trial, weights=weights, training=False, gradients=False, stateful=True)
        unshifted = None
        try:
            unshifted = variant.run(windows).outputs
            if max(compare(unshifted, variant.run(windows, shift=axis).outputs).values()) > 1e-4:
                return False
        except Fault:
            if unshifted is not None:
                return False
    return True


def _cost(trial: Trial, windows: Windows) -> Cost:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _attend(trial, windows)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        _attend(trial, windows).sum().backward()
        seconds.append(time.perf_counter() - start)
    return Cost(min(seconds), sum(saved.values()), _bf16_error(trial, windows))


def _attend(trial: Trial, windows: Windows) -> Tensor:
    """Attention is fused unless the encoding has its own `logits`."""
    encoding, above = trial.encoding, ~causal_mask(windows.time)
    q, k, v, x = (values.clone().requires_grad_() for values in (windows.q, windows.k, windows.k, windows.x))
    coords = windows.coords(encoding.axes)
    q, k = encoding.rotate(q, k, x, coords)
    if overrides(encoding, "logits"):
        return encoding.logits(q, k, x, coords).masked_fill(above, -torch.inf).softmax(-1).to(v.dtype) @ v
    bias = encoding.bias(coords)
    mask = None if bias is None else bias.masked_fill(above, -torch.inf).to(v.dtype)
    return nn.functional.scaled_dot_product_attention(
        q.to(v.dtype), k.to(v.dtype), v, mask, is_causal=mask is None, scale=trial.shape.head_dim**-0.5
    )


def _bf16_error(trial: Trial, windows: Windows) -> float | str:
    trial, above = replace(trial, training=False, gradients=False), ~causal_mask(windows.time)
    try:
        exact, rounded = (
            replace(trial, autocast=autocast).run(windows).outputs["logits"].float().masked_fill(above, -torch.inf)
            for autocast in (False, True)
        )
    except Fault as fault:
        return f"it cannot run, because {fault}"
    return float((exact.softmax(-1) - rounded.softmax(-1)).abs().max())
