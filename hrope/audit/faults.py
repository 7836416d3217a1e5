"""Find the faults of an encoding in every layer of a model.

Every leak is found in one way. A `Change` alters something that an output must not depend on, and `_probe` measures
how far the output moves. The same probe confirms a leak in float64, and names the method and the inputs at fault.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from hrope.audit.passes import (
    MAX_LOGITS,
    SHORT,
    Crash,
    Cuts,
    Fault,
    Inputs,
    Setup,
    checked_call,
    constant_buffers,
    seed_cpu,
    trained,
)
from hrope.core.errors import HropeError
from hrope.encodings.build import Maker
from hrope.encodings.interface import Encoding, Shape
from hrope.model.attention import allows_cache, mask_later_keys

ROUNDING = 1e-4  # the relative difference that float32 may explain

# By kind of leak: what the method does wrong, and the usual fix.
_LEAKS = {
    "state": (
        "keeps state from an earlier call, or has a source of randomness of its own",
        "Drop running statistics and caches of anything that depends on the inputs. Draw from torch's global RNG.",
    ),
    "batch": (
        "leaks from other examples of the batch",
        "Do not reduce, index or reshape across dimension 0, as BatchNorm or a `.max()` without `dim` does.",
    ),
    "future": (
        "leaks from later {}",
        "Position i may use only positions up to i. Use cumsum or cummax in place of a statistic of the whole window, "
        "pad a convolution on the left only, and mask before you normalise or sum over keys.",
    ),
    "backward": (
        "leaks in the backward pass: the gradient of a token's output involves later tokens or other examples",
        "Look at straight-through terms such as `y - y.detach()`, at hooks, and at any custom backward.",
    ),
    "length": (
        "leaks the window's length: its output for a prefix is not the prefix of its output",
        "Scale by `shape.context` or by the query's own position, not by the length or the last coordinate. "
        "A cache keyed by shape, a `reshape` in place of a `transpose`, or a private RNG has this effect too.",
    ),
    "size": (
        "gives an example another output when it is alone in the batch",
        "Do not use the batch's size or other examples. A cache that is keyed by shape has this effect too.",
    ),
}
_SYMPTOMS = ("backward", "length", "size")  # any other leak causes these too, so they are reported only alone

Found = dict[str, Fault]  # of one output of one layer: the first leak of each kind, and the first "interface" fault


class Change(NamedTuple):
    """Something that must not alter the output for the tokens before the cuts.

    state           The instance has seen other inputs before.
    batch, future   The tokens from each cut on are changed. A cut at 0 changes a whole example.
    backward        Likewise, but the gradients are compared.
    length          The windows end at the cut.
    size            The last example is alone in the batch.
    """

    kind: str
    inputs: Inputs
    cuts: Cuts = 0
    only: str | None = None  # the one input that is changed, to find which input a leak comes through


@contextmanager
def isolated() -> Iterator[None]:
    """Work on a copy of the CPU's random state, and with autograd even if the caller turned it off."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        yield
    _reference.cache_clear()


@isolated()
def require_sound(make: Maker, shape: Shape, name: str, exhaustive: bool = False) -> list[Setup]:
    """Raise an HropeError that lists the encoding's faults, or else return a setup for each of its instances.

    `exhaustive` takes longer: later layers get all the checks on long windows too, and the first is cut more often.
    Torch's global RNG is left as it was.
    """
    found: dict[tuple[str, str], dict[int, Fault]] = defaultdict(dict)  # each fault, by the layers that have it
    setups = [Setup(make, replace(shape, layer=layer)) for layer in range(shape.layers)]
    with suppress(Fault):
        if setups[0].encoding.shared:
            setups = setups[:1]
    for layer, setup in enumerate(setups):
        try:
            faults = [fault for each in setup.for_each_output() for fault in _find_faults(each, exhaustive)]
        except Fault as fault:  # of the constructor
            faults = [fault]
        for each in faults:
            found[each.method, each.what][layer] = each
    if not found:
        return setups
    message = f"{name} has {len(found)} {'faults' if len(found) > 1 else 'fault'}:"
    for layers in found.values():
        first = layers[min(layers)]
        message += f"\n- In {'layers' if len(layers) > 1 else 'layer'} {', '.join(map(str, layers))}"
        if len(layers) == len(setups) and first.method != "embed":
            message += " (every layer)"
        message += f", `{first.method}` {first.what}."
        if first.when:
            message += f" Seen {first.when}."
        if first.fix:
            message += f"\n  {first.fix}"
    raise HropeError(message)


def _find_faults(initial: Setup, exhaustive: bool) -> Iterable[Fault]:
    """Return the faults in one output of one layer. Long windows are tried only if short ones show no fault."""
    found: Found = {}
    short = initial.draw(SHORT + 1, SHORT)
    few = short[:3]
    try:
        _check_rotated_dimension(initial, short[:2])
        for setup in (initial, initial.in_evaluation()):
            for inputs in (short[:7], short[:2, :2], short[:1, :1]):
                _check_values(setup, inputs)
        _check_rotation_suits_cache(initial.in_evaluation().encoding, short)
    except Fault as fault:  # the encoding may leak as well
        found["interface"] = fault
    try:
        moved = with_moved_weights(initial, few)
        if _probe(moved, Change("future", few, SHORT)):
            # Nothing was changed, so the output depends on a step counter. That is no leak, but would look like one.
            initial = replace(initial, stateful=True)
            moved = replace(moved, stateful=True)
        _search_short_windows(found, initial, moved, short, few)
        if not found:
            for setup in (initial, moved):
                _check_added_loss(setup, short[:6].changed([0, SHORT] * 3))  # so that the examples are unlike
        if initial.shape.context > SHORT and not found:
            _search_long_windows(found, initial, moved, exhaustive)
    except Fault as fault:
        found.setdefault("interface", fault)
    return found.values()


def _other_weights(initial: Setup) -> Iterator[Setup]:
    """Yield the setup with weights that training might reach, starting with those that suit most encodings."""
    for weights in ("positive", "nudged", "negative", "mixed", "large"):
        if constant_buffers(initial.encoding):
            yield replace(initial, weights=weights, moves_buffers=True)
        if trained(initial.encoding):
            yield replace(initial, weights=weights)


def with_moved_weights(initial: Setup, inputs: Inputs) -> Setup:
    """Return a setup whose weights have left their initial values, if the encoding still gives numbers with any."""
    for setup in _other_weights(initial):
        with suppress(Crash):
            if not _is_non_finite(setup, inputs):
                return setup
    return initial


def _search_short_windows(found: Found, initial: Setup, moved: Setup, short: Inputs, few: Inputs) -> None:
    """Cut after every token, with every choice of weights and in every mode. `few` are some examples of `short`."""
    main = [initial, initial.in_evaluation(), moved, moved.in_evaluation()]
    setups = [*main, *_other_weights(initial)]
    setups += [setup.in_evaluation() for setup in setups if setup.weights in ("negative", "large")]
    setups += [replace(moved, grad=False), replace(moved, training=False), replace(moved, autocast=True)]
    time = short.time
    for number, setup in enumerate(dict.fromkeys(setups)):
        seed = number + 100 * setup.shape.layer
        cuts = torch.randperm(short.batch, generator=seed_cpu(seed))
        many = short if setup == moved else few
        changes = [*_batch_changes(many), Change("future", short, cuts % max(time - 1, 1) + 1)]
        if setup.grad and setup.weights != "large" and not setup.autocast:
            changes.append(Change("backward", many, cuts % time))
        if setup in main:
            changes = [
                Change("state", few),
                *changes,
                Change("length", few, 1 + number % 2),
                Change("length", few, max(time - 5 - number, 1)),
                Change("size", few),
            ]
        _apply(found, replace(setup, seed=seed), *changes)
    if moved.run(few).is_random:  # a random branch may be taken only now and then
        for seed in range(1000, 1030):
            _apply(found, replace(moved, seed=seed), Change("future", few, (seed + 7 * torch.arange(3)) % time + 1))


def _search_long_windows(found: Found, initial: Setup, moved: Setup, exhaustive: bool) -> None:
    """Make a few cuts in longer windows. These passes are costly, so later layers get fewer of them."""
    shape = initial.shape
    context = shape.context
    whole = initial.draw(1, context)
    # The cuts are odd, so that they fall inside any usual chunk.
    changes = Change("future", whole, (context - 4) | 1), Change("length", whole, context // 3 | 1)
    _apply(found, moved, *changes)
    if shape.layer > 0 and not exhaustive:
        return
    _apply(found, moved.in_evaluation(), *changes)

    # The checks that need a batch or a backward pass get shorter windows, where a whole one is large.
    is_fullest = exhaustive and shape.layer == 0
    logits = MAX_LOGITS if is_fullest else MAX_LOGITS // 12
    time = min(context, max(math.isqrt(logits // shape.heads), SHORT))
    _check_values(initial, initial.draw(1, context, rates=[1]), time)  # every token starts a segment
    if shape.layer == 0:
        _check_values(initial.in_evaluation(), initial.draw(1, context, rates=[0]))  # no token does
    cuts_by_length = [(time, [time * 7 // 8 | 1, time // 2 | 1])]
    if is_fullest:  # a cut after every token, as far as the memory allows
        time = min(context, int(math.cbrt(MAX_LOGITS / max(shape.heads, 4))) + 2)
        cuts_by_length.append((time, list(range(time - 1, 0, -1))))
    for time, cuts in cuts_by_length:
        inputs = initial.draw(len(cuts), time)
        _apply(
            found, moved, *_batch_changes(inputs), Change("future", inputs, cuts), Change("backward", inputs[:1], cuts)
        )


def _batch_changes(inputs: Inputs) -> list[Change]:
    """Change a random half of the examples, and then the other half."""
    half = torch.randperm(inputs.batch) % 2
    return [Change("batch", inputs, is_kept * inputs.time) for is_kept in (half, 1 - half)]


def _apply(found: Found, setup: Setup, *changes: Change) -> None:
    """Probe each change in turn, and record the leaks of kinds that are new."""
    for change in changes:
        if change.kind in found or (change.kind in _SYMPTOMS and found.keys() & _LEAKS):
            continue
        # State, or a leak across the batch, would pass for a leak from later tokens.
        if "state" in found:
            setup = replace(setup, stateful=True)
        if change.kind == "future" and "batch" in found:
            change = change._replace(inputs=change.inputs[:1])
        try:
            size = _leak(setup, change)
        except Crash as crash:
            if setup.weights == "initial" and not setup.autocast:  # it need not run with random weights, nor in bf16
                found.setdefault("interface", crash)
            continue
        if size:
            for symptom in _SYMPTOMS:
                found.pop(symptom, None)
            found[change.kind] = _describe_leak(setup, change, size)


@lru_cache(maxsize=1)
def _reference(setup: Setup, inputs: Inputs) -> tuple[Tensor, bool]:
    """Return the output for unchanged inputs, and whether it is random. Consecutive changes often share it."""
    output, _, is_random, _ = setup.run(inputs)
    return output.detach(), is_random


def _probe(setup: Setup, change: Change) -> float:
    """Return the largest relative difference that a change makes before its cuts. Zero means not a single bit."""
    kind, inputs, cuts, only = change
    if kind == "backward":
        before, after = (setup.gradients(each, cuts, is_probe=True) for each in (inputs, inputs.changed(cuts)))
        for name in inputs.activations:  # a later token must get no gradient at all
            after[name] = after[name] * inputs.before(cuts)
        return max(_peak(before[name] - after[name]) / (1 + _peak(before[name])) for name in before)

    if kind == "state":  # two instances have seen equally many batches, but different ones
        outputs = []
        for history in ((inputs[:1, :1], inputs.changed(0)), (inputs, inputs[:1, :1])):
            encoding = setup.new_instance()
            for earlier in history:
                replace(setup, method="logits").run(earlier, encoding)
            outputs.append(setup.run(inputs, encoding).output)
        return difference(setup, *outputs)

    output, is_random = _reference(setup, inputs)
    if kind in ("batch", "future"):
        changed = inputs.changed(cuts, only, 30 if setup.weights == "large" else 3)
        return difference(setup, output, setup.run(changed).output, inputs.before(cuts).transpose(1, 2))

    if is_random:  # in a part of the batch, the random numbers would fall on other tokens
        return 0
    part = inputs[-1:] if kind == "size" else inputs[:, :cuts]
    if part.time <= SHORT:  # makes any cache outside the instance stale
        setup.run(part.changed(0))
    alone = setup.run(part).output
    return difference(setup, output[-part.batch :, :, : part.time, : alone.shape[-1]], alone)


def _leak(setup: Setup, change: Change) -> float:
    """Return the difference that a change makes, or 0 if rounding explains it.

    Most causal code gives the same bits whatever comes later. Where it does not, the probe is repeated in float64:
    a rounding error then shrinks by nine orders of magnitude, and a leak stays as it was.
    """
    floor = ROUNDING / 10 if change.kind in ("length", "size") else 0  # a matrix of another size is rounded otherwise
    size = _probe(setup, change)
    if size <= floor:
        return 0
    try:
        limit = max(1e-5 * min(size, 1), 1e-13, floor)
        size = _probe(replace(setup, float64=True), change)
    except Fault:  # the encoding cannot run in float64
        limit = 0.5 if setup.autocast else ROUNDING
    return size if size > limit else 0


def _describe_leak(setup: Setup, change: Change, size: float) -> Fault:
    """Name the first method that shows a leak, and each input that is enough to show it."""
    what, fix = _LEAKS[change.kind]
    inputs = change.inputs
    if change.kind in ("batch", "future"):
        names = [name for name in inputs.activations | inputs.coords if _leak(setup, change._replace(only=name))]
        what = what.format("coordinates" if names and set(names) <= set(inputs.coords) else "tokens")
        if names:
            what += f", through {' and '.join(names)}"
    when = f"{setup}, with windows of {inputs.time} tokens, by a relative {size:.1g}"
    return Fault(setup.first_method(partial(_leak, change=change)), what, fix, when)


@torch.no_grad()
def difference(setup: Setup, before: Tensor, after: Tensor, rows: Tensor | bool = True) -> float:
    """Return the largest relative difference in what the model uses of two outputs, for the tokens in `rows`."""
    if setup.method == "embed":
        return _peak((before - after) / (1 + before.abs()) * rows)
    counted = torch.ones(before.shape[-2:], dtype=torch.bool).tril_() & rows
    if not (before != after).logical_and_(counted).view(torch.uint8).max():  # faster than `any`
        return 0
    step = (before - after).where(counted, torch.nan)
    if (step.isinf() & before.minimum(after).isneginf()).any():  # only one of the two hides a key
        return 1
    # A constant in a row cancels in the softmax, so each row is measured from its largest logit.
    top, index = before.where(step.isfinite(), -torch.inf).max(-1, keepdim=True)
    return _peak(step.sub_(step.gather(-1, index)).div_(before.abs().add_(1 + top.abs())))


def _peak(values: Tensor) -> float:
    """Return the largest finite magnitude. Other values are the concern of `_check_values`."""
    return float(values.abs().nan_to_num_(0, 0).max()) if values.numel() else 0


def _is_non_finite(setup: Setup, inputs: Inputs, strict: bool = False) -> bool:
    """Whether the embedding or an attention weight is not finite. A softmax is finite if its largest logit is."""
    output = setup.run(inputs, strict=strict).output.detach()
    if setup.method != "embed":
        output = mask_later_keys(output).amax(-1)
    return not output.isfinite().all()


def _check_values(setup: Setup, inputs: Inputs, backward: int = SHORT) -> None:
    """Check the interface, that the output is finite, and that the gradients for `backward` tokens are."""
    when = f"{setup}, with windows of {inputs.time} tokens"
    fix = "Look for a division by zero, an overflow, or the log or root of zero or of a negative distance."
    if _is_non_finite(setup, inputs, strict=True):
        what = "value" if setup.method == "embed" else "attention logit (NaN, +inf, or -inf for all of a query's keys)"
        raise Fault(setup.first_method(partial(_is_non_finite, inputs=inputs)), f"gives a non-finite {what}", fix, when)
    if not setup.grad:
        return
    for name, gradient in setup.gradients(inputs[:, :backward], backward).items():
        if not gradient.isfinite().all():
            fix += " A mask or `torch.where` afterwards does not help, even above the diagonal: clamp the argument."
            raise Fault("` or `".join(setup.own_methods()), f"gives a non-finite gradient for {name}", fix, when)


def _check_added_loss(setup: Setup, inputs: Inputs) -> None:
    """An added loss must be the mean of its examples' own, or training would depend on how a batch is shared out."""
    *_, is_random, together = setup.run(inputs)
    if together is None:
        return
    if not together.isfinite():
        raise Fault("add_loss", "gets a value that is not finite", "Look for a log of zero, or a division by zero.")
    alone = [setup.run(inputs[row : row + 1]).added_loss for row in range(inputs.batch)]
    mean = sum(loss for loss in alone if loss is not None) / inputs.batch
    if not is_random and abs(together - mean) > ROUNDING * abs(together) + 1e-7:
        what = "gets a value that depends on which examples share a batch, and so on the number of devices"
        fix = "Compute a loss for each example, and pass those or their mean. Do not sum over dimension 0."
        raise Fault("add_loss", what, fix, str(setup))


@torch.no_grad()
def _check_rotation_suits_cache(encoding: Encoding, inputs: Inputs) -> None:
    """A KV cache holds rotated keys, so even a shift that cancels in the logits must not depend on later tokens."""
    if not allows_cache(encoding):
        return
    half = max(1, inputs.time // 2)
    whole = encoding.rotation(inputs.coords)
    start = encoding.rotation(inputs[:, :half].coords)
    if whole and start and not whole.sin[..., :half, :].allclose(start.sin, atol=1e-5):
        fix = "Compute a token's angles from the coordinates up to its own, or override `rotate` instead."
        raise Fault("rotation", "gives a token angles that depend on later coordinates", fix)


@torch.no_grad()
def _check_rotated_dimension(setup: Setup, inputs: Inputs) -> None:
    """RoPE along the heads leaks nothing, because it cancels in the logits. But it leaves no position signal."""
    q, _, x, coords = inputs.arguments()
    same = q[0, 0, 0].expand_as(q)  # one vector for every head and token
    with suppress(Crash):  # which the later checks report more precisely
        q, k = map(Tensor.float, checked_call(setup.new_instance(), "rotate", same.clone(), same.clone(), x, coords))
        close = partial(torch.allclose, atol=1e-4)
        is_rotation = q.shape == k.shape == same.shape and close(q, k) and close(q.norm(dim=-1), same.norm(dim=-1))
        if is_rotation and close(q, q[:1, :, :1]) and close(q[:, 0], same[:, 0]) and not close(q, same):
            what = "rotates along the heads' axis and not along time, so the rotation cancels in the attention logits"
            fix = "q and k are [batch, heads, time, head_dim]: time is dimension 2."
            raise Fault(setup.own_methods()[0], what, fix)
