"""Run one layer's encoding on synthetic inputs as the model would, and check that each call keeps to the interface."""

import contextlib
import importlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hrope.core.errors import HropeError
from hrope.encodings.auxiliary import ADDED_LOSS, collecting
from hrope.encodings.build import Maker, check_instance
from hrope.encodings.interface import Coords, Encoding, Rotation, Shape, overrides
from hrope.model.attention import attention_weights, mask_later_keys

# How many of a window's first tokens are kept: one number for all examples, or one for each.
Cuts = int | list[int] | Tensor
SHORT = 24  # the tokens of the windows that are cut after every token
MAX_LOGITS = 2**23  # in a pass that keeps its activations; one window of the published model has this many
seed_cpu = torch.default_generator.manual_seed  # the audit runs on a copy of the CPU's random state
# An error is never placed in these files and folders, which only call the encoding's code or are called by it.
_HROPE_CALLERS = "audit", "cli", "core", "encodings/build.py", "encodings/interface.py", "encodings/rotary.py"
_LIBRARY_CODE = (
    Path(torch.__file__).parent,
    Path(importlib.__file__).parent,
    Path(contextlib.__file__),
    *map(Path(__file__).parents[1].joinpath, _HROPE_CALLERS),
)


@dataclass
class Fault(Exception):
    """What is wrong with one method, the usual fix, and the circumstances in which the fault showed."""

    method: str
    what: str
    fix: str
    when: str = ""


class Crash(Fault):
    """An exception in the encoding's code."""


def place(error: BaseException) -> str:
    """Return " at file:line" for the innermost line of the encoding's own code that an error came through, if any."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if not frame.filename.startswith("<frozen") and not any(map(file.is_relative_to, _LIBRARY_CODE)):
            return f" at {file}:{frame.lineno}"
    return ""


@contextlib.contextmanager
def _crashes_of(method: str, when: str = "") -> Iterator[None]:
    """Turn an exception into a Crash of one method."""
    try:
        yield
    except (Exception, SystemExit) as error:
        # hrope rewords what a constructor raises, but the line is in the original.
        cause = error.__cause__ if isinstance(error, HropeError) and error.__cause__ else error
        what = f"raises {type(cause).__name__}{place(cause)}: {' '.join(str(cause).split()).rstrip('.')}"
        fix = "It must take any batch size, and windows of 1 to `shape.context` tokens." if when else ""
        raise Crash(method, what, fix, when) from None


@dataclass(frozen=True, eq=False)
class Inputs:
    """A batch of synthetic windows. `inputs[examples, tokens]` is a part of the batch."""

    activations: dict[str, Tensor]  # q and k [batch, time, heads, head_dim], and x [batch, time, 1, width]
    coords: Coords

    def __getitem__(self, index: Any) -> "Inputs":
        activations = {name: values[index] for name, values in self.activations.items()}
        return Inputs(activations, {axis: values[index] for axis, values in self.coords.items()})

    @property
    def batch(self) -> int:
        return len(self.activations["x"])

    @property
    def time(self) -> int:
        return self.activations["x"].shape[1]

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Coords]:
        """Return copies of q, k, x and coords. q and k are transposed as in the model, where a `view` of them fails."""
        q, k, x = (values.transpose(1, 2).clone() for values in self.activations.values())
        return q, k, x[:, 0], {axis: values.clone() for axis, values in self.coords.items()}

    def before(self, cuts: Cuts) -> Tensor:
        """Return [batch, time, 1, 1], which is true before each example's cut. Any further cuts are ignored."""
        return torch.arange(self.time).view(-1, 1, 1) < torch.as_tensor(cuts).view(-1, 1, 1, 1)[: self.batch]

    def changed(self, cuts: Cuts, only: str | None = None, size: int = 3) -> "Inputs":
        """Change the tokens from each cut on: in all inputs, or `only` in one of q, k, x and the axes.

        The new values are larger and off centre, so that they also move a maximum, a rank or the sign of a mean.
        Each boundary is removed, and one is put wherever there was none. The token axis never changes.
        """
        kept = self.before(cuts)
        sign = (-1) ** kept.sum(1, keepdim=True)
        result = self[:]  # new dicts of the same tensors
        for name, values in self.activations.items():
            if only in (None, name):
                result.activations[name] = values.where(kept, size * (sign - values))
        for axis, values in self.coords.items():
            if only in (None, axis) and axis != "token":
                result.coords[axis] = _count(values.diff(prepend=values[:, :1]) ^ ~kept.flatten(1))
        return result


def _count(boundaries: Tensor) -> Tensor:
    """Turn [batch, time], which is 1 at the first token of each segment, into coordinates that start at 0."""
    counts = boundaries.cumsum(1)
    return counts - counts[:, :1]


class Pass(NamedTuple):
    """The result of one forward pass."""

    output: Tensor  # the logits [batch, heads, time, time], or the embedding [batch, 1, time, width]
    leaves: dict[str, Tensor]  # the activations and parameters that gradients flow to
    is_random: bool  # whether the encoding drew from torch's global generator
    added_loss: Tensor | None


@dataclass(frozen=True)
class Setup:
    """One layer's encoding with chosen weights, in a chosen mode. A copy of a setup has its own instance."""

    make: Maker
    shape: Shape
    method: str = "logits"  # a pass stops after this method, and gives the embedding or the logits so far
    weights: str = "initial"  # or a kind of `_moved_weight`
    moves_buffers: bool = False  # whether constant buffers are replaced like the weights
    training: bool = True
    grad: bool = True  # whether autograd is on
    autocast: bool = False  # to bf16
    float64: bool = False
    stateful: bool = False  # if so, each pass gets a new instance
    seed: int = 0  # every pass starts from this seed

    def __str__(self) -> str:
        mode = "training" if self.training else "evaluation"
        words = f"in {mode} mode {'with' if self.grad else 'without'} gradients"
        if self.autocast:
            words += " under bf16 autocast"
        if self.weights != "initial":
            moved = "parameters and buffers" if self.moves_buffers else "parameters"
            words += f", once its {moved} leave their initial values"
        return words

    def in_evaluation(self) -> "Setup":
        """Return this setup in the mode of the analyses."""
        return replace(self, training=False, grad=False)

    def for_each_output(self) -> list["Setup"]:
        """Return a setup for the embedding, if the model asks this layer for one, and a setup for the logits."""
        if self.shape.layer == 0 and overrides(self.encoding, "embed"):
            return [replace(self, method="embed"), self]
        return [self]

    @cached_property
    def encoding(self) -> Encoding:
        """The instance that all passes share, unless the setup is stateful."""
        return self.new_instance()

    @torch.no_grad()
    def new_instance(self) -> Encoding:
        """Make the encoding with this setup's weights and mode. Every instance of a setup is the same."""
        seed_cpu(self.shape.layer)
        with _crashes_of("__init__"):
            with self._precision():
                encoding = self.make(self.shape)
            check_instance(encoding)
            if self.float64:
                # Tables that were just computed in float64 keep their precision. All else is as in float32.
                narrow = replace(self, float64=False).new_instance()
                for tensor, original in zip(_tensors(encoding.double()), _tensors(narrow), strict=True):
                    if tensor.requires_grad or not tensor.allclose(original.to(tensor), atol=1e-3):
                        tensor.copy_(original)
            elif self.weights != "initial":
                tensors = list(trained(encoding).values())
                if self.moves_buffers:
                    tensors += constant_buffers(encoding)
                for number, tensor in enumerate(tensors):
                    tensor.copy_(_moved_weight(tensor, self.weights, number))
            encoding.train(self.training)
        return encoding

    def draw(self, batch: int, time: int, rates: Sequence[float] = (0.3, 0.05, 0.6, 0, 0.15, 1)) -> Inputs:
        """Return random inputs, no longer than the context. The examples take the `rates` of boundaries in turn."""
        shape = self.shape
        time = min(time, shape.context)
        seed_cpu(0)
        q, k = torch.randn(2, batch, time, shape.heads, shape.head_dim)
        x = torch.randn(batch, time, 1, shape.width)
        coords = {}
        for axis in self.encoding.axes:
            rate = 1 if axis == "token" else torch.tensor(rates).repeat(batch)[:batch, None]
            coords[axis] = _count(torch.rand(batch, time) < rate)
        return Inputs({"q": q, "k": k, "x": x}, coords)

    def run(self, inputs: Inputs, encoding: Encoding | None = None, strict: bool = False) -> Pass:
        """Call the methods in the model's order. `strict` also checks what they do with their arguments."""
        if encoding is None:
            encoding = self.new_instance() if self.stateful else self.encoding
        seeded = seed_cpu(self.seed).get_state()
        with self._precision() as stack, torch.set_grad_enabled(self.grad), collecting() as collector:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16, self.autocast))
            if inputs.batch * self.shape.heads * inputs.time**2 > 2 * MAX_LOGITS:  # too large for a backward pass
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty))

            # The encoding gets copies of the leaves, so that it can harm neither them nor `inputs`.
            leaves = {name: values.detach().requires_grad_(self.grad) for name, values in inputs.activations.items()}
            q, k, x, coords = Inputs(leaves, inputs.coords).arguments()
            if self.autocast:
                q = q.bfloat16()
                k = k.bfloat16()
            call = partial(checked_call, encoding, q=q, k=k, x=x, coords=coords, strict=strict)

            # Call the methods up to `self.method`.
            embedding = call("embed") if self.shape.layer == 0 else None
            if self.method == "embed":
                output = (0 * x if embedding is None else embedding.expand_as(x))[:, None]
            else:
                if strict:  # `rotate` and `logits` call these two, but a fault should bear the right name
                    call("rotation")
                    call("bias")
                visible = call("mask") if callable(encoding.mask) else None
                if self.method != "mask":
                    q, k = (part.to(q.dtype) for part in call("rotate"))
                if self.method == "logits":
                    output = call("logits", q=q, k=k)
                else:  # the logits as they would be without the later methods
                    with _crashes_of(self.method):
                        output = Encoding.logits(encoding, q, k, x, coords) if self.method == "bias" else q @ k.mT
                if visible is not None:
                    output = output.masked_fill(~visible[:, None], -torch.inf)
            with _crashes_of("add_loss` or `log"):
                added_loss = collector.values().get(ADDED_LOSS)
        return Pass(output, leaves | trained(encoding), not torch.get_rng_state().equal(seeded), added_loss)

    def gradients(self, inputs: Inputs, cuts: Cuts, is_probe: bool = False) -> dict[str, Tensor]:
        """Return the gradients of a random loss on the embedding, or on the attention weights, before each cut.

        A probe for leaks leaves out the added loss, which may read later tokens. Its softmax has a high temperature, so
        that every key that is not hidden gets a gradient, however low its logit is.
        """
        output, leaves, _, added_loss = self.run(inputs)
        temperature = 1e4 if is_probe else 1
        seed_cpu(0)
        upstream = torch.randn(output.shape[2:]) * inputs.before(cuts).transpose(1, 2)
        with _crashes_of("` or `".join(self.own_methods()), "in the backward pass"), self._precision():
            if self.method != "embed":
                output = attention_weights(mask_later_keys(output) / temperature) * temperature
            loss = (output * upstream).sum().requires_grad_()  # a constant output gives gradients of zero
            if added_loss is not None and not is_probe:
                loss = loss + added_loss
            found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return {name: values.to_dense() for name, values in zip(leaves, found, strict=True)}

    def own_methods(self) -> list[str]:
        """Name the methods of the encoding's own class that make the output, in the order in which they apply."""
        if self.method == "embed":
            return ["embed"]
        rotating = "rotate" if overrides(self.encoding, "rotate") else "rotation"
        return [name for name in ("mask", rotating, "bias", "logits") if overrides(self.encoding, name)] or ["logits"]

    def first_method(self, shows: Callable[["Setup"], object]) -> str:
        """Name the first method after which a fault already `shows`."""
        *early, last = self.own_methods()
        for method in early:
            with contextlib.suppress(Crash):
                if shows(replace(self, method=method)):
                    return method
        return last

    def _precision(self) -> contextlib.ExitStack:
        """Return a context that computes in float64 if this setup asks for that. It is already entered."""
        stack = contextlib.ExitStack()
        if self.float64:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            stack.enter_context(_Float64())
        return stack


def trained(encoding: Encoding) -> dict[str, Tensor]:
    """Return the parameters that are trained, by the names that a fault gives them."""
    return {f"the parameter {name}": weight for name, weight in encoding.named_parameters() if weight.requires_grad}


def constant_buffers(encoding: Encoding) -> list[Tensor]:
    """Return the buffers that may be a gate or a counter. Masks, frequencies and indices are not constant."""
    fixed = [tensor for tensor in _tensors(encoding) if tensor.numel() and not tensor.requires_grad]
    return [tensor for tensor in fixed if (tensor == (tensor.flatten()[0] if tensor.is_floating_point() else 0)).all()]


def _tensors(encoding: Encoding) -> list[Tensor]:
    return [*encoding.parameters(), *encoding.buffers()]


def _moved_weight(tensor: Tensor, kind: str, number: int) -> Tensor:
    """Return values that training might reach. They open a gate of either sign that starts at zero or saturated."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.tensor(10**6 if kind == "large" else 1)
    noise = 0.3 + 0.6 * torch.rand(tensor.shape)
    if tensor.squeeze().ndim > 1:  # a matrix gets both signs, and keeps the size of what it multiplies
        noise = (noise - 0.6) * 6 / tensor[0].numel() ** 0.5
    if kind == "nudged":
        return tensor + 0.05 * noise
    return noise * {"positive": 1, "negative": -1, "mixed": (-1) ** number, "large": 20}[kind]


class _Float64(torch.overrides.TorchFunctionMode):
    """Runs code that was written for float32 in float64, by widening every tensor and dtype that torch is given."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        result = func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})
        return torch.float32 if result is torch.float64 else result  # so that a test of `dtype` takes its usual path


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_widened(value.dtype))
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.promote_types(value, torch.float64)
    return value


class _WatchedCoords(dict[str, Tensor]):
    """Coordinates that note an axis that is asked for in vain."""

    undeclared: str | None = None
    # These two go through `__missing__`, which a dict's own do not.
    get = Mapping.get  # type: ignore[assignment]
    __contains__ = Mapping.__contains__

    def __missing__(self, axis: str) -> Tensor:
        self.undeclared = axis
        raise KeyError(axis)


def checked_call(
    encoding: Encoding, method: str, q: Tensor, k: Tensor, x: Tensor, coords: Coords, strict: bool = False
) -> Any:
    """Call one method with the arguments that it takes, and raise a Fault if it breaches the interface.

    With `strict`, the method may neither change its arguments nor ask for an undeclared axis.
    """
    # Call the method. An undeclared axis is the cause of any KeyError, so that fault takes the place of a crash.
    activations = {"q": q, "k": k, "x": x} if method in ("rotate", "logits") else {}
    arguments = activations | {f"coords[{axis!r}]": values for axis, values in coords.items()}
    copies = {name: values.nan_to_num() for name, values in arguments.items() if strict}  # NaN would differ from itself
    watched = _WatchedCoords(coords)
    batch, time, width = x.shape
    heads = q.shape[1]
    when = f"with a batch of {batch} and windows of {time} {'tokens' if time > 1 else 'token'}"
    author = method
    if not overrides(encoding, method):  # then the method only passes on to another
        author = {"rotate": "rotation", "logits": "bias"}.get(method, method)
    try:
        with _crashes_of(author, when):
            result = getattr(encoding, method)(*activations.values(), watched)
    finally:
        if strict and watched.undeclared is not None:
            fix = f"Only declared axes are passed. Write `axes = {(watched.undeclared, *coords)!r}`."
            raise Fault(method, f"reads the axis {watched.undeclared!r}, which is not declared in `axes`", fix)

    # Check that the arguments are as they were.
    changed = [name for name, copy in copies.items() if not arguments[name].nan_to_num().equal(copy)]
    if list(map(id, watched.values())) != list(map(id, coords.values())):
        changed.append("coords")
    if strict and changed:
        fix = "The model uses its inputs again. Write `a = a + b` for `a += b`, or clone first."
        raise Fault(method, f"changes its input {changed[0]} in place", fix)

    # Check the type and the shape of the result.
    shape = _float_shape(result)
    if method == "rotation":
        wanted = "a Rotation or None"
        is_valid = isinstance(result, Rotation | None)
    elif method == "rotate":
        wanted = f"q and k, both floats of the shape [{batch}, {heads}, {time}, channels]"
        shapes = list(map(_float_shape, result)) if isinstance(result, tuple | list) else []
        is_valid = [each[:-1] for each in shapes] == [(batch, heads, time)] * 2
        is_valid = is_valid and (overrides(encoding, "logits") or shapes[0] == shapes[1])
    elif method == "mask":
        wanted = f"booleans of the shape [batch, time, time] = {[batch, time, time]}"
        is_boolean = isinstance(result, Tensor) and result.dtype == torch.bool
        is_valid = result is None or (is_boolean and result.shape in [(batch, time, time), (1, time, time)])
    elif method == "embed":
        wanted = f"floats of the shape [batch, time, width] = {[batch, time, width]}"
        is_valid = result is None or shape in [(batch, time, width), (1, time, width)]
    else:
        wanted = f"floats of the shape [batch, heads, time, time] = {[batch, heads, time, time]}"
        is_valid = shape == (batch, heads, time, time)
        if method == "bias":
            is_valid = result is None or shape in [(b, h, time, time) for b in (1, batch) for h in (1, heads)]
    if not is_valid:
        fix = "Check the order of the dimensions, and the dtype."
        raise Fault(method, f"returns {_described(result)}, but must return {wanted}", fix, when)
    return result


def _float_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of a tensor of floats, and an empty one for anything else."""
    return value.shape if isinstance(value, Tensor) and value.is_floating_point() else ()


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of the shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_described, value[:4]))})"
    return "None" if value is None else f"a {type(value).__name__}"
