"""One layer's encoding, with chosen weights and in a chosen mode, run on synthetic windows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from hrope.encodings.audit.calls import blaming, call, check_instance
from hrope.encodings.audit.precision import in_float64
from hrope.encodings.audit.windows import Windows
from hrope.encodings.interface import Encoding, Shape, overrides

Maker = Callable[[Shape], Encoding]
Weights = Literal["initial", "nudged", "positive", "negative", "mixed", "large"]
MAX_LOGITS = 2**23  # in a pass that keeps its activations; one window of the published model has this many


@dataclass(frozen=True)
class Pass:
    """The tensors of one forward pass. `outputs` has "embed" if the encoding gave one, and "logits"."""

    outputs: dict[str, Tensor]
    inputs: dict[str, Tensor]
    parameters: dict[str, Tensor]
    random: bool  # whether it drew from torch's global generator


@dataclass(frozen=True)
class Trial:
    """The circumstances under which an encoding is run. Every pass starts from the same random seed."""

    make: Maker
    shape: Shape
    weights: Weights = "initial"
    buffers: bool = False  # whether constant buffers are replaced like the weights
    training: bool = True
    gradients: bool = True
    autocast: bool = False  # to bf16
    float64: bool = False
    only: str | None = None  # the one method whose share of the logits is returned, to find which is to blame
    stateful: bool = False  # if so, each pass gets a new instance
    seed: int = 0

    def __str__(self) -> str:
        mode = f"in {'training' if self.training else 'evaluation'} mode"
        mode += f" with{'' if self.gradients else 'out'} gradients" + " under bf16 autocast" * self.autocast
        moved = "parameters and buffers" if self.buffers else "parameters"
        return mode if self.weights == "initial" else f"{mode}, once its {moved} leave their initial values"

    @cached_property
    def encoding(self) -> Encoding:
        return self.new_instance()

    @cached_property
    def _references(self) -> dict[Windows, Pass]:
        return {}

    def new_instance(self) -> Encoding:
        torch.default_generator.manual_seed(self.shape.layer)
        with blaming("__init__"), self._precision():
            encoding = self.make(self.shape)
        check_instance(encoding)
        with torch.no_grad(), blaming("__init__"):
            if self.float64:
                # Tables that were just computed in float64 keep their precision. All else is the float32 trial's.
                narrow = _tensors(replace(self, float64=False).new_instance())
                for name, tensor in _tensors(encoding.double()).items():
                    if tensor.requires_grad or not tensor.allclose(narrow[name].to(tensor), atol=1e-3):
                        tensor.copy_(narrow[name])
            elif self.weights != "initial":
                tensors = trained(encoding) + (constant_buffers(encoding) if self.buffers else [])
                for number, tensor in enumerate(tensors):
                    tensor.copy_(_moved(tensor, self.weights, number))
            encoding.train(self.training)
        return encoding

    def run(self, windows: Windows, encoding: Encoding | None = None, strict: bool = False, shift: str = "") -> Pass:
        """Run the methods in the model's order. `strict` checks more of the interface, and `shift` moves one axis."""
        if encoding is None:
            encoding = self.new_instance() if self.stateful else self.encoding
        coords = {axis: values + 3 * (axis == shift) for axis, values in windows.coords(encoding.axes).items()}
        dtype = torch.float64 if self.float64 else torch.float32
        inputs = {name: getattr(windows, name).to(dtype).detach().requires_grad_(self.gradients) for name in "qkx"}
        seeded = torch.default_generator.manual_seed(self.seed).get_state()
        with self._precision() as stack, torch.set_grad_enabled(self.gradients):
            stack.enter_context(torch.autocast("cpu", torch.bfloat16, enabled=self.autocast))
            if windows.batch * self.shape.heads * windows.time**2 > 2 * MAX_LOGITS:  # it gets no backward pass
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
            q, k, x = (values.clone() for values in inputs.values())
            if self.autocast:
                q, k = q.bfloat16(), k.bfloat16()
            outputs = {}
            if self.shape.layer == 0 and (embed := call(encoding, "embed", (q, k, x), coords, strict)) is not None:
                outputs["embed"] = embed.expand(windows.batch, -1, -1)
            for method in ("rotation", "bias") if strict else ():
                call(encoding, method, (q, k, x), coords, strict)
            q, k = (part.to(q.dtype) for part in call(encoding, "rotate", (q, k, x), coords, strict))
            if self.only == "bias" and (bias := call(encoding, "bias", (q, k, x), coords, strict)) is not None:
                outputs["logits"] = bias.expand(windows.batch, self.shape.heads, -1, -1)
            elif self.only:
                with blaming(self.only):
                    outputs["logits"] = q @ k.mT
            else:
                outputs["logits"] = call(encoding, "logits", (q, k, x), coords, strict)
        parameters: dict[str, Tensor] = {name: p for name, p in encoding.named_parameters() if p.requires_grad}
        return Pass(outputs, inputs, parameters, random=not torch.get_rng_state().equal(seeded))

    def reference(self, windows: Windows) -> Pass:
        """Return the pass that others are compared with. The latest is kept, for the next probe."""
        if windows not in self._references:
            self._references.clear()
            result = self.run(windows)
            outputs = {name: output.detach() for name, output in result.outputs.items()}
            self._references[windows] = Pass(outputs, {}, {}, result.random)
        return self._references[windows]

    def logit_methods(self) -> list[str]:
        """Name the encoding's own methods that shape the logits, in the order in which they are applied."""
        own = [name for name in ("rotation", "rotate", "bias", "logits") if overrides(self.encoding, name)]
        return [name for name in own if name != "rotation" or "rotate" not in own] or ["logits"]

    def _precision(self) -> AbstractContextManager[ExitStack]:
        stack = ExitStack()
        if self.float64:
            stack.enter_context(in_float64())
        return stack


def both_modes(trial: Trial) -> tuple[Trial, Trial]:
    """Return the trial as training runs it, and as the analyses do."""
    return trial, replace(trial, training=False, gradients=False)


def gradients(result: Pass, output: Tensor, weights: Tensor, method: str) -> dict[str, Tensor]:
    """Return the gradients of `(output * weights).sum()`, for each input and parameter that has one."""
    if not output.requires_grad:
        return {}
    leaves = result.inputs | {f"the parameter {name}": values for name, values in result.parameters.items()}
    with blaming(method, "in the backward pass"):
        found = torch.autograd.grad(output, list(leaves.values()), weights.to(output.dtype), allow_unused=True)
    return {name: values.to_dense() for name, values in zip(leaves, found, strict=True) if values is not None}


def trained(encoding: Encoding) -> list[Tensor]:
    return [parameter for parameter in encoding.parameters() if parameter.requires_grad]


def constant_buffers(encoding: Encoding) -> list[Tensor]:
    """Return the buffers that may be a gate or a counter. Masks, frequencies and indices are not constant."""
    fixed = [tensor for tensor in _tensors(encoding).values() if tensor.numel() and not tensor.requires_grad]
    return [t for t in fixed if (t == (t.flatten()[0] if t.is_floating_point() else 0)).all()]


def _tensors(encoding: Encoding) -> dict[str, Tensor]:
    return dict([*encoding.named_parameters(), *encoding.named_buffers()])


def _moved(tensor: Tensor, weights: Weights, number: int) -> Tensor:
    """Return values that training might reach. They open a gate of either sign that starts at zero or saturated."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.tensor(10**6 if weights == "large" else 1)
    noise = 0.3 + 0.6 * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(number))
    if tensor.squeeze().ndim > 1:  # a matrix gets both signs, and keeps the size of what it multiplies
        noise = (noise - 0.6) * 6 / tensor[0].numel() ** 0.5
    if weights == "nudged":
        return tensor + 0.05 * noise
    return noise * {"positive": 1, "negative": -1, "mixed": (-1) ** number, "large": 20}[weights]
