"""Search one layer's encoding for leaks, and name the method and the input that each comes through."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from hrope.encodings.audit import probes
from hrope.encodings.audit.calls import Crash, Fault
from hrope.encodings.audit.probes import Probe
from hrope.encodings.audit.trial import Trial, Weights, both_modes, constant_buffers, trained
from hrope.encodings.audit.windows import Windows, causal_mask

ROUNDING = 1e-4  # the relative difference that float32 may explain

_KINDS = {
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


class LeakSearch:
    """Collects the leaks of one layer's encoding in `found`, at most one of each kind for each output."""

    def __init__(self, trial: Trial) -> None:
        self.initial = trial
        self.moved = trial  # with other weights, once `in_short_windows` has found some that the encoding accepts
        self.outputs = {"logits"}
        self.found: dict[tuple[str, str], Fault] = {}
        self.crash: Crash | None = None  # the first exception, which does not end the search

    def in_short_windows(self, windows: Windows) -> None:
        """Cut after every token, with every choice of weights and in every mode."""
        few, time = windows.part(slice(3), windows.time), windows.time
        self.moved, self.outputs = self._moved(few), set(self.initial.run(few).outputs)
        if any(probes.compare(self.moved.run(few).outputs, self.moved.run(few).outputs).values()):
            # A step counter is no leak, but it would look like one.
            self.initial, self.moved = replace(self.initial, stateful=True), replace(self.moved, stateful=True)
        main = list(dict.fromkeys([*both_modes(self.initial), *both_modes(self.moved)]))
        for number, trial in enumerate(dict.fromkeys([*main, *self._other_trials()])):
            trial = replace(trial, seed=number + 100 * trial.shape.layer)
            order = torch.randperm(windows.batch, generator=torch.Generator().manual_seed(trial.seed))
            if number < len(main):
                self._judge("state", trial, few, partial(probes.histories, windows=few))
            if any(kind == "state" for kind, _ in self.found):
                trial = replace(trial, stateful=True)
            many = windows if number == len(main) - 2 else few  # all of them with moved weights, in training mode
            self._batch(trial, many)
            self._future(trial, windows, order % max(time - 1, 1) + 1)
            if trial.gradients and trial.weights != "large" and not trial.autocast:
                self._backward(trial, many, order[: many.batch] % time)
            if number < len(main):
                self._parts(trial, few, sorted({1 + number % 2, max(time - 5 - number, 1)}))
                alone = partial(probes.parts, windows=few, lengths=[time], examples=slice(-1, None))
                self._judge("size", trial, few, alone)
        if self.moved.run(few).random:  # a random branch may be taken only now and then
            for seed in range(1000, 1030):
                self._future(replace(self.moved, seed=seed), few, (seed + 7 * torch.arange(few.batch)) % time + 1)

    def in_whole_window(self, window: Windows, evaluation: bool) -> None:
        """Change the last tokens of one long window, and cut it short. Passes of this length are costly."""
        for trial in both_modes(self.moved)[: 1 + evaluation]:
            self._future(trial, window, torch.tensor([(window.time - 4) | 1]))  # odd, so inside any usual chunk
            self._parts(trial, window, [window.time // 3 | 1])

    def in_batch(self, windows: Windows, kept: Tensor) -> None:
        """Look across a batch of longer windows, across the given cuts, and at the backward pass."""
        self._batch(self.moved, windows)
        self._future(self.moved, windows, kept)
        self._backward(self.moved, windows.part(slice(1), windows.time), kept[:1])

    def _other_trials(self) -> Iterator[Trial]:
        encoding, moved = self.initial.encoding, self.moved
        for buffers in [False] * bool(trained(encoding)) + [True] * bool(constant_buffers(encoding)):
            for weights in get_args(Weights)[1:]:
                modes = both_modes(replace(self.initial, weights=weights, buffers=buffers))
                yield from modes if weights in ("negative", "large") else modes[:1]
        yield from (replace(moved, gradients=False), replace(moved, training=False), replace(moved, autocast=True))

    def _moved(self, windows: Windows) -> Trial:
        """Return the trial furthest from the initial weights in which the encoding still gives numbers."""
        encoding = self.initial.encoding
        choices: list[tuple[Weights, bool]] = [("positive", True)] if constant_buffers(encoding) else []
        choices += [("positive", False), ("nudged", False)] if trained(encoding) else []
        for weights, buffers in choices:
            trial = replace(self.initial, weights=weights, buffers=buffers)
            with suppress(Crash):
                if (trial.run(windows).outputs["logits"][..., causal_mask(windows.time)] < torch.inf).all():
                    return trial
        return self.initial

    def _batch(self, trial: Trial, windows: Windows) -> None:
        half = torch.randperm(windows.batch, generator=torch.Generator().manual_seed(trial.seed)) % 2
        cuts = [half * windows.time, (1 - half) * windows.time]
        self._judge("batch", trial, windows, partial(probes.changed_inputs, windows=windows, cuts=cuts))

    def _future(self, trial: Trial, windows: Windows, kept: Tensor) -> None:
        if any(kind == "batch" for kind, _ in self.found):  # which would pass for a leak from later tokens
            windows, kept = windows.part(slice(1), windows.time), kept[:1]
        self._judge("future", trial, windows, partial(probes.changed_inputs, windows=windows, cuts=[kept]))

    def _backward(self, trial: Trial, windows: Windows, kept: Tensor) -> None:
        self._judge("backward", trial, windows, partial(probes.changed_gradients, windows=windows, kept=kept))

    def _parts(self, trial: Trial, windows: Windows, lengths: list[int]) -> None:
        self._judge("length", trial, windows, partial(probes.parts, windows=windows, lengths=lengths))

    def _judge(self, kind: str, trial: Trial, windows: Windows, probe: Probe) -> None:
        """Record what a probe finds, with the method and the inputs that are enough to show it."""
        floor = ROUNDING / 10 if kind in ("length", "size") else 0.0  # matrices of another size are rounded otherwise
        known = {output for other, output in self.found if other == kind or kind in _SYMPTOMS}
        try:
            sizes = _significant(probe, trial, floor) if self.outputs - known else {}
        except Crash as crash:
            if trial.weights == "initial" and not trial.autocast:  # it need not run with random weights, nor in bf16
                self.crash = self.crash or crash
            return
        for output, size in sizes.items():
            if output in known:
                continue
            *early, method = ["embed"] if output == "embed" else trial.logit_methods()
            for name in reversed(early):
                with suppress(Crash):
                    method = name if output in _significant(probe, replace(trial, only=name), floor) else method
            what, fix = _KINDS[kind]
            if kind in ("batch", "future"):
                names = [*windows.steps] if output == "embed" else ["q", "k", "x", *windows.steps]
                names = [name for name in names if output in _significant(partial(probe, inputs=[name]), trial)]
                what = what.format("coordinates" if names and set(names) <= set(windows.steps) else "tokens")
                what += f", through {' and '.join(names)}" if names else ""
            when = f"{trial}, with windows of {windows.time} tokens, by a relative {size:.1g}"
            for symptom in _SYMPTOMS:
                self.found.pop((symptom, output), None)
            self.found[kind, output] = Fault(method, what, fix, when)


def _significant(probe: Probe, trial: Trial, floor: float = 0.0) -> dict[str, float]:
    """Return the differences that rounding does not explain.

    Most causal code gives the same bits whatever comes later. Where it does not, the probe is repeated in float64:
    a rounding error then shrinks by nine orders of magnitude, and a leak stays as it was.
    """
    found = {output: size for output, size in probe(trial).items() if size > floor}
    if not found:
        return {}
    try:
        precise = probe(replace(trial, float64=True))
    except Fault:
        return {output: size for output, size in found.items() if size > (0.5 if trial.autocast else ROUNDING)}
    limits = {output: max(1e-5 * min(size, 1.0), 1e-13, floor) for output, size in found.items()}
    return {output: precise[output] for output in found if precise.get(output, 0.0) > limits[output]}
