"""Find the faults of an encoding in every layer of a model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import torch

from hrope.core.errors import HropeError
from hrope.encodings.audit.calls import Crash, Fault, call
from hrope.encodings.audit.leaks import LeakSearch
from hrope.encodings.audit.trial import MAX_LOGITS, Maker, Pass, Trial, both_modes, gradients
from hrope.encodings.audit.windows import SHORT, Windows, causal_mask
from hrope.encodings.interface import Shape, overrides

Draw = Callable[[tuple[str, ...], int, int], Windows]


def require_sound(make: Maker, shape: Shape, name: str, exhaustive: bool = False) -> None:
    """Raise an HropeError that lists the encoding's faults, if it has any. Torch's global RNG is left as it was.

    `exhaustive` takes longer: later layers get all the checks on long windows too, and the first is cut more often.
    """
    found: dict[tuple[str, str], tuple[Fault, list[int]]] = {}
    draw = cache(partial(Windows.draw, shape))
    with isolated():
        for layer in range(shape.layers):
            trial = Trial(make, replace(shape, layer=layer))
            for fault in _faults(trial, draw, exhaustive):
                found.setdefault((fault.method, fault.what), (fault, []))[1].append(layer)
            if "encoding" in vars(trial) and trial.encoding.shared:
                break
    if found:
        lines = [_line(fault, layers, layer + 1) for fault, layers in found.values()]
        raise HropeError("\n".join([f"{name} has {len(found)} fault{'s' * (len(found) > 1)}:", *lines]))


@contextmanager
def isolated() -> Iterator[None]:
    """Work on a copy of the CPU's random state, and with autograd even if the caller turned it off."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        yield


def _line(fault: Fault, layers: list[int], instances: int) -> str:
    where = f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
    where += " (every layer)" if len(layers) == instances and fault.method != "embed" else ""
    seen = f" Seen {fault.when}." if fault.when else ""
    return f"- In {where}, `{fault.method}` {fault.what}.{seen}" + (f"\n  {fault.fix}" if fault.fix else "")


def _faults(trial: Trial, draw: Draw, exhaustive: bool) -> list[Fault]:
    shape, search, faults = trial.shape, LeakSearch(trial), []
    try:
        axes, time = tuple(trial.encoding.axes), min(SHORT, shape.context)
        short = draw(axes, time + 1, time)
        try:
            _check_rotated_dimension(trial, short)
            for mode in both_modes(trial):
                for batch, length in ((7, time), (2, min(2, time)), (1, 1)):
                    _check_values(mode, short.part(slice(batch), length))
            _check_rotation_suits_cache(both_modes(trial)[1], short)
        except Fault as fault:  # it may leak as well
            faults.append(fault)
        search.in_short_windows(short)
        if shape.context > time and not (faults or search.found):
            _search_long_windows(search, trial, draw, exhaustive)
    except Fault as fault:
        faults = faults or [fault]
    faults = faults or ([search.crash] if search.crash else [])
    return [*faults, *search.found.values()]


def _search_long_windows(search: LeakSearch, trial: Trial, draw: Draw, exhaustive: bool) -> None:
    shape, axes = trial.shape, tuple(trial.encoding.axes)
    window, thorough = draw(axes, 1, shape.context), exhaustive or shape.layer == 0
    # The checks that need a batch or a backward pass get a shorter window, where a whole one is large.
    logits = MAX_LOGITS if exhaustive and shape.layer == 0 else MAX_LOGITS // 12
    time = min(shape.context, max(math.isqrt(logits // shape.heads), SHORT))
    if thorough:
        for mode in both_modes(trial)[: 1 + (shape.layer == 0)]:
            _check_values(mode, _extreme(window, mode.training), backward=time)
    search.in_whole_window(window, evaluation=thorough)
    if thorough:
        search.in_batch(draw(axes, 2, time), torch.tensor([time * 7 // 8 | 1, time // 2 | 1]))
    if exhaustive and shape.layer == 0:
        time = min(shape.context, int((MAX_LOGITS / max(shape.heads, 4)) ** (1 / 3)) + 2)
        search.in_batch(Windows.draw(shape, axes, time - 1, time), torch.arange(time - 1, 0, -1))


def _extreme(windows: Windows, many: bool) -> Windows:
    """Return one window in which every token starts a segment, or none does."""
    first = windows.part(slice(1), windows.time)
    return replace(first, steps={axis: torch.full_like(steps, many) for axis, steps in first.steps.items()})


def _check_values(trial: Trial, windows: Windows, backward: int = SHORT) -> None:
    """Check the interface, that the outputs are finite, and that the gradients for `backward` tokens are."""
    when, result = f"{trial}, with windows of {windows.time} tokens", trial.run(windows, strict=True)
    fix = "Look for a division by zero, an overflow, or the log or root of zero or of a negative distance."
    if "embed" in result.outputs and not result.outputs["embed"].isfinite().all():
        raise Fault("embed", "gives a non-finite value", fix, when)
    if not _gives_weights(result):
        *early, last = trial.logit_methods()
        method = next((name for name in early if not _gives_weights(replace(trial, only=name).run(windows))), last)
        what = "gives a non-finite attention logit (NaN, +inf, or -inf for all of a query's keys)"
        raise Fault(method, what, fix, when)
    if not trial.gradients:
        return
    del result
    windows = windows.part(slice(None), backward)
    for name, values in training_gradients(trial, windows).items():
        if not values.isfinite().all():
            method = "embed" if name.startswith("embed") else "` or `".join(trial.logit_methods())
            fix += " A mask or `torch.where` afterwards does not help, even above the diagonal: clamp the argument."
            raise Fault(method, f"gives a non-finite gradient for {name.partition(':')[2]}", fix, when)


def training_gradients(trial: Trial, windows: Windows) -> dict[str, torch.Tensor]:
    """Return the gradients of a random loss on the embedding and on the attention weights, as "output:leaf"."""
    found: dict[str, torch.Tensor] = {}
    result = trial.run(windows)
    for name in list(result.outputs):
        result = trial.run(windows) if found else result  # a backward pass frees the graph
        output, method = result.outputs[name], name
        if name == "logits":
            output = output.masked_fill(~causal_mask(windows.time), -torch.inf).softmax(-1)
            method = "` or `".join(trial.logit_methods())
        weights = torch.randn(output.shape[-2:]).expand_as(output)
        found |= {f"{name}:{leaf}": values for leaf, values in gradients(result, output, weights, method).items()}
    return found


def _gives_weights(result: Pass) -> bool:
    """Whether the softmax of each row is finite, which it is exactly if the row's maximum is."""
    logits = result.outputs["logits"].detach()
    above = ~causal_mask(logits.shape[-1])
    return all(head.masked_fill(above, -torch.inf).amax(-1).isfinite().all() for head in logits.unbind(1))


@torch.no_grad()
def _check_rotation_suits_cache(trial: Trial, windows: Windows) -> None:
    """A KV cache holds rotated keys, so even a shift that cancels in the logits must not depend on later tokens."""
    encoding, half = trial.new_instance(), max(1, windows.time // 2)
    if overrides(encoding, "rotate") or overrides(encoding, "logits"):
        return
    whole, start = (
        encoding.rotation(each.coords(encoding.axes)) for each in (windows, windows.part(slice(None), half))
    )
    if whole and start and not torch.allclose(whole.sin[..., :half, :], start.sin, atol=1e-5):
        fix = "Compute a token's angles from the coordinates up to its own, or override `rotate` instead."
        raise Fault("rotation", "gives a token angles that depend on later coordinates", fix)


@torch.no_grad()
def _check_rotated_dimension(trial: Trial, windows: Windows) -> None:
    """RoPE along the heads leaks nothing, because it cancels in the logits. But it leaves no position signal."""
    if min(trial.shape.heads, windows.time) < 2:
        return
    encoding, windows = trial.new_instance(), windows.part(slice(2), windows.time)
    same = windows.q[:1, :1, :1].expand_as(windows.q)
    tensors = (same.clone(), same.clone(), windows.x.clone())
    try:
        q, k = call(encoding, "rotate", tensors, windows.coords(encoding.axes), strict=False)
    except Crash:  # the later checks report it more precisely
        return
    close = partial(torch.allclose, atol=1e-4)
    if q.shape == k.shape == same.shape:
        q, k = q.float(), k.float()
        by_head_alone = close(q, q[:1, :, :1]) and close(q[:, 0], same[:, 0]) and not close(q, same)
        if by_head_alone and close(q, k) and close(q.norm(dim=-1), same.norm(dim=-1)):
            what = "rotates along the heads' axis and not along time, so the rotation cancels in the attention logits"
            raise Fault(
                trial.logit_methods()[0], what, "q and k are [batch, heads, time, head_dim]: time is dimension 2."
            )
