"""Experiments that measure how much an encoding's output depends on something that it must not see.

Each returns the largest relative difference that it found, for "embed" and for "logits". Zero means none at all.
"""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor

from hrope.encodings.audit.trial import Trial, gradients
from hrope.encodings.audit.windows import SHORT, Windows, causal_mask

Differences = dict[str, float]
Probe = Callable[..., Differences]  # takes a Trial
EVERY_EXAMPLE = slice(None)


def changed_inputs(
    trial: Trial, windows: Windows, cuts: Iterable[Tensor], inputs: Collection[str] | None = None
) -> Differences:
    """Change each example from its cut onwards, and compare the outputs before the cut."""
    before, size = trial.reference(windows).outputs, 30.0 if trial.weights == "large" else 3.0
    return _largest(compare(before, trial.run(windows.changed(kept, inputs, size)).outputs, kept) for kept in cuts)


def changed_gradients(trial: Trial, windows: Windows, kept: Tensor) -> Differences:
    """Differentiate the outputs before each cut. No gradient may reach a later token, or change with one."""
    found = {}
    earlier = torch.arange(windows.time) < kept[:, None]
    for name in ("embed", "logits") if trial.shape.layer == 0 else ("logits",):
        both = []
        for variant in (windows, windows.changed(kept)):
            result = trial.run(variant)
            if name not in result.outputs:
                break
            output = result.outputs[name]
            both.append(gradients(result, output, _loss_weights(name, output.detach(), earlier), name))
        else:
            found[name] = 0.0
            for leaf in both[0].keys() & both[1].keys():
                first, second = both[0][leaf], both[1][leaf]
                if leaf in ("q", "k", "x"):
                    second = second * (earlier[:, :, None] if leaf == "x" else earlier[:, None, :, None])
                found[name] = max(found[name], _peak(first - second) / (1 + _peak(first)))
    return found


def parts(trial: Trial, windows: Windows, lengths: Iterable[int], examples: slice = EVERY_EXAMPLE) -> Differences:
    """Compare the output for a part of the batch with that part of the whole batch's output."""
    whole = trial.reference(windows)
    if whole.random:  # the random numbers would fall on other tokens
        return {}
    found = []
    for time in lengths:
        part = windows.part(examples, time)
        if time <= SHORT:  # a cache outside the instance is then stale, if it can be
            trial.run(part.changed(torch.zeros(part.batch)))
        expected = {
            name: output[examples, :, :time, :time] if name == "logits" else output[examples, :time]
            for name, output in whole.outputs.items()
        }
        found.append(compare(expected, trial.run(part).outputs))
    return _largest(found)


def histories(trial: Trial, windows: Windows) -> Differences:
    """Give the same windows to two instances, which have seen equally many others before."""
    other, short = windows.changed(torch.zeros(windows.batch)), windows.part(slice(1), 1)
    last = []
    for history in ((short, other), (windows, short)):
        encoding = trial.new_instance()
        for earlier in history:
            trial.run(earlier, encoding)
        last.append(trial.run(windows, encoding).outputs)
    return compare(last[0], last[1])


@torch.no_grad()
def compare(first: dict[str, Tensor], second: dict[str, Tensor], kept: Tensor | None = None) -> Differences:
    """Compare what the model uses of two outputs, for the first `kept[example]` tokens or for all."""
    batch, _, time, _ = first["logits"].shape
    rows = torch.ones(batch, time, 1, dtype=torch.bool) if kept is None else torch.arange(time) < kept[:, None]
    rows, found = rows.view(batch, time, 1), {}
    if "embed" in first or "embed" in second:
        a, b = (outputs.get("embed", torch.zeros(())) for outputs in (first, second))
        found["embed"] = _peak((a - b) / (1 + a.abs()) * rows)
    counted = (rows & causal_mask(time))[:, None]
    heads = 1 if time > 256 else first["logits"].shape[1]  # at a time, which bounds the memory
    pairs = zip(first["logits"].split(heads, 1), second["logits"].split(heads, 1), strict=True)
    found["logits"] = max(_logit_difference(a, b, counted) for a, b in pairs)
    return found


def _logit_difference(a: Tensor, b: Tensor, counted: Tensor) -> float:
    """A constant in a row cancels in the softmax, so each row is measured from its largest logit."""
    if not (a != b).logical_and_(counted).view(torch.uint8).max():
        return 0.0
    if (counted & ((a.isneginf() & b.isfinite()) | (b.isneginf() & a.isfinite()))).any():
        return 1.0
    change = (a - b).masked_fill_(~counted, torch.nan)
    top, where = a.masked_fill(~change.isfinite(), -torch.inf).max(-1, keepdim=True)
    return _peak((change - change.gather(-1, where)) / (1 + a.abs() + top.abs()))


def _loss_weights(name: str, output: Tensor, rows: Tensor) -> Tensor:
    """Return a random gradient for some rows of an output. Like a softmax's, it sums to zero in a row of logits."""
    generator = torch.Generator().manual_seed(0)
    if name == "embed":
        return torch.randn(output.shape, generator=generator) * rows[:, :, None]
    time = output.shape[-1]
    counted = (rows[:, None, :, None] & causal_mask(time)) & (output > -1e4)
    weights = torch.randn(time, time, generator=generator).to(output.dtype) * counted
    return (weights - weights.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1)) * counted


def _peak(values: Tensor) -> float:
    """Non-finite values are another check's concern."""
    return float(values.abs().nan_to_num_(0, 0).max()) if values.numel() else 0.0


def _largest(several: Iterable[Differences]) -> Differences:
    found: Differences = {}
    for differences in several:
        found |= {name: max(size, found.get(name, 0.0)) for name, size in differences.items()}
    return found
