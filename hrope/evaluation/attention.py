"""One pass through the model serves every measurement of a text: the attention, the losses, and the keys for edits.

a(i, j) is the log of the attention from query i to key j, averaged over the layers and heads before the log.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_modules.heldout import HeldOutDocument, Window
from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng
from hrope.evaluation.measurement import Arrays, PerDocument
from hrope.model.capture import KVCache
from hrope.model.edits import Site, find_restarts, find_sites, set_displacement
from hrope.model.subject import Subject

_HIDDEN = -9000  # a mask is minus infinity, or a number such as -1e4 or -1e9; no bias by distance comes near this
_CPU_QUERIES = 64  # in a block
_GPU_WEIGHTS = 2**26  # of one layer's attention, in a batch of windows


def is_hidden(log_attention: Tensor) -> Tensor:
    """Where a mask hides the key from the query. Such a pair is no data, and every analysis leaves it out."""
    return log_attention < _HIDDEN


def visible_change(after: Tensor, before: Tensor) -> Tensor:
    """Stack the change of log attention, and a 1 for each pair that is visible both times. Other pairs have zeros."""
    visible = ~(is_hidden(after) | is_hidden(before))
    return torch.stack(((after - before).where(visible, 0), visible.to(after.dtype)))


def _log_sum_of_heads(layer: Tensor) -> Tensor:
    """A CPU is four times as fast with blocks of queries, which fit its cache and skip most of the later keys."""
    if not layer.is_cpu:
        return layer.logsumexp(dim=1)
    batch, _, queries, keys = layer.shape
    total = layer.new_full((batch, queries, keys), -math.inf)
    for start in range(0, queries, _CPU_QUERIES):
        stop = start + _CPU_QUERIES
        visible = keys - queries + stop
        total[:, start:stop, :visible] = layer[:, :, start:stop, :visible].logsumexp(dim=1)
    return total


def log_mean_attention(layers: Iterator[Tensor]) -> Tensor:
    """a(i, j) as [batch, queries, keys], from each layer's log attention [batch, heads, queries, keys]."""
    layer = next(layers)
    total = _log_sum_of_heads(layer)
    heads = layer.shape[1]
    for layer in layers:
        total = torch.logaddexp(total, _log_sum_of_heads(layer))
        heads += layer.shape[1]
    return total - math.log(heads)


def labels_of(subject: Subject, window: Window, axis: str) -> Tensor:
    """The coordinate that the model was fed on an axis. For a model without that axis, the true coordinate."""
    return window.coords[:, subject.axes.index(axis)] if subject.sees(axis) else window.true[axis]


def windows_at_once(subject: Subject) -> int:
    """A GPU wants few, large operations. On a CPU a batch gains nothing, and would only take memory."""
    return 1 if subject.device == "cpu" else max(1, _GPU_WEIGHTS // (subject.attention_shape[1] * subject.context**2))


# The shared pass


@dataclass
class WindowOutputs:
    """What the pass gives for one window. Only what some measurement `needs` is filled in."""

    window: Window
    sizes: np.ndarray  # the bytes of text in each token
    log_attention: Tensor = field(init=False)  # a(i, j): [time, time]
    cache: KVCache | None = None
    losses: Tensor = field(init=False)  # of each token but the first


class WindowHooks(NamedTuple):
    """Measures one window: `layer` gets each log attention [heads, time, time], and `finish` gives the arrays."""

    finish: Callable[[WindowOutputs], Arrays]
    layer: Callable[[Tensor], None] | None = None


class _Job(NamedTuple):
    """One window in the pass, with the measurements that read the window, and its document's sums so far."""

    outputs: WindowOutputs
    readers: dict["WindowMeasurement", WindowHooks]
    sums: dict["WindowMeasurement", Arrays]


class WindowMeasurement(PerDocument):
    """A measurement that adds up over a document's windows. Those of the same text and labels share their pass.

    A subclass defines `zeros` and `read`. The other methods before those two say which windows it gets.
    """

    # Whether to read a short document, or the short end of one, which the attention analyses leave out.
    reads_short_windows: ClassVar[bool] = False

    def text(self, subject: Subject, document: HeldOutDocument) -> TokenStream:
        """The text that is cut into windows. A subclass that changes the text also needs its own `shared_pass`."""
        return document.load()

    def label_rule(self) -> tuple[str, str] | None:
        """An axis, and the rule whose labels are fed in place of the model's own."""
        return None

    def reads(self, number: int) -> bool:
        """Whether to read a document's window of that number."""
        return True

    def needs(self, subject: Subject) -> Literal["attention", "cache", "losses"] | None:
        """What the pass must give. A KV cache comes with the attention. With None, the model is not run."""
        return "attention"

    def zeros(self, subject: Subject) -> Arrays:
        """The arrays of a document without windows, in the types in which they are stored."""
        raise NotImplementedError

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        """One window's share of the document's arrays."""
        raise NotImplementedError

    def reader(self, subject: Subject, window: Window) -> WindowHooks:
        """Override this in place of `read` to see each layer."""
        return WindowHooks(lambda outputs: self.read(subject, outputs))

    def shared_pass(self) -> Hashable:
        return WindowMeasurement, self.label_rule()

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        return next(self.measure_with([], subject, [document]))[0]

    def measure_with(
        self, others: Sequence[Any], subject: Subject, documents: Sequence[HeldOutDocument]
    ) -> Iterator[list[Arrays]]:
        zeros = {measurement: measurement.zeros(subject) for measurement in (self, *others)}
        by_document = [{each: _cast(arrays) for each, arrays in zeros.items()} for _ in documents]

        def jobs() -> Iterator[_Job]:
            for document, sums in zip(documents, by_document, strict=True):
                text = self.text(subject, document)
                long_enough = len(document_windows(len(text), subject.context))
                for number, start in enumerate(range(0, len(text) - 1, subject.context)):  # one token predicts nothing
                    reading = [m for m in zeros if m.reads(number) and (number < long_enough or m.reads_short_windows)]
                    if not reading:
                        break
                    stop = min(start + subject.context, len(text))
                    window = subject.window(text, document.name, start, stop, self.label_rule())
                    readers = {measurement: measurement.reader(subject, window) for measurement in reading}
                    yield _Job(WindowOutputs(window, text.sizes[start:stop]), readers, sums)

        waiting = jobs()
        while batch := list(islice(waiting, windows_at_once(subject))):
            _measure_batch(subject, batch)
        for sums in by_document:
            yield [_cast(sums[measurement], zeros[measurement]) for measurement in zeros]


def _cast(arrays: Arrays, like: Arrays | None = None) -> Arrays:
    """Copy arrays into the types of `like`, or else into float64, in which they are added up."""
    return {name: values.astype(like[name].dtype if like else float) for name, values in arrays.items()}


def _measure_batch(subject: Subject, batch: list[_Job]) -> None:
    """Run the model on some windows, and add what each measurement reads to the sums of the window's document."""
    needs = {measurement.needs(subject) for job in batch for measurement in job.readers}
    windows = [job.outputs.window for job in batch]
    lengths = [len(window.tokens) for window in windows]
    # A short window is padded at its end, which no earlier token can notice. The padding repeats the window's last
    # coordinates, so that no distance is negative.
    tokens = pad_sequence([window.tokens for window in windows], batch_first=True)
    positions = torch.arange(tokens.shape[1])
    coords = torch.stack([window.coords[positions.clamp(max=len(window.tokens) - 1)] for window in windows])
    cache = KVCache("cache" in needs, "losses" in needs)

    def layers() -> Iterator[Tensor]:
        for layer in subject.log_attention_by_layer(tokens, coords, 0, cache):
            for row, length in enumerate(lengths):
                for reader in batch[row].readers.values():
                    if reader.layer:
                        reader.layer(layer[row, :, :length, :length])
            yield layer

    attention = log_mean_attention(layers()) if needs & {"attention", "cache"} else None
    losses = cache.losses
    if "losses" in needs and losses is None:
        losses = subject.token_losses(tokens, coords)

    for row, (outputs, readers, sums) in enumerate(batch):
        length = lengths[row]
        if attention is not None:
            outputs.log_attention = attention[row, :length, :length]
            outputs.cache = cache.of_window(row)
            # A softmax spreads a NaN over its row, so the first key shows any.
            _require_numbers(subject, outputs.window, outputs.log_attention[:, 0])
        if losses is not None:
            outputs.losses = losses[row, : length - 1].cpu()
            _require_numbers(subject, outputs.window, outputs.losses)
        for measurement, reader in readers.items():
            for name, values in reader.finish(outputs).items():
                sums[measurement][name] += values


def _require_numbers(subject: Subject, window: Window, values: Tensor) -> None:
    if values.isnan().any():
        raise HropeError(
            f"The logits of {subject.name} are NaN in the document {window.document}, so it has no score. "
            "Mend its encoding, or leave it out of runs=."
        )


# Edits of a boundary


def choose_sites(subject: Subject, window: Window, axis: str, kind: str, most: int) -> list[Site]:
    """Up to `most` places for a merge or a split, drawn by the seed. Raising `most` keeps the earlier places."""
    labels = labels_of(subject, window, axis)
    sites = find_sites(labels, find_restarts(axis, labels, window.true), kind)
    order = derive_rng(subject.seed, kind, window.document, window.start).permutation(len(sites))
    return [sites[index] for index in order[:most]]


class Editor:
    """The attention in one window, up to `stop`, after the displacement across a boundary has been set.

    The tokens before an edit cannot notice the edit, so only the later tokens are run again. `cache` is what the pass
    over the unedited window has left.
    """

    def __init__(
        self, subject: Subject, window: Window, axis: str, cache: KVCache | None, stop: int | None = None
    ) -> None:
        self.subject = subject
        self.axis = axis
        self.tokens = window.tokens[:stop]
        self.coords = window.coords[:stop]
        self._cache = cache
        self._restarts = find_restarts(axis, labels_of(subject, window, axis), window.true)

    def edited(self, at: int, displacements: list[int], stop: int | None = None) -> Iterator[Tensor]:
        """Each layer's log attention, as [displacements, heads, queries from `at` to `stop`, keys]."""
        column = self.subject.axes.index(self.axis)
        until = next((restart for restart in self._restarts if restart > at), None)
        coords = torch.stack([set_displacement(self.coords[:stop], column, at, d, until) for d in displacements])
        return self.subject.log_attention_by_layer(self.tokens[:stop], coords, at, self._cache)

    def log_attention(self, at: int, displacements: list[int]) -> Iterator[Tensor]:
        """a(i, j) of the queries from `at`, in batches that take no more memory than a batch of whole windows."""
        room = windows_at_once(self.subject) * self.subject.context**2
        size = max(1, room // ((len(self.tokens) - at) * len(self.tokens)))
        for first in range(0, len(displacements), size):
            yield log_mean_attention(self.edited(at, displacements[first : first + size]))
