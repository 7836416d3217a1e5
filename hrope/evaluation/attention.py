"""One pass through the model serves every measurement of a text: a(i, j), the losses, and the keys for edits."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_modules.heldout import HeldOutDocument, Window
from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows
from hrope.core.errors import HropeError
from hrope.evaluation.measurement import Arrays, PerDocument
from hrope.model.capture import KVCache
from hrope.model.subject import Subject

# A mask is minus infinity, or a number such as -1e4 or -1e9. No bias by distance comes near this log attention.
_HIDDEN = -9000
_CPU_QUERIES = 64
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
        rows, visible = slice(start, start + _CPU_QUERIES), keys - queries + start + _CPU_QUERIES
        total[:, rows, :visible] = layer[:, :, rows, :visible].logsumexp(dim=1)
    return total


def log_mean_attention(layers: Iterator[Tensor]) -> Tensor:
    """a(i, j) as [batch, queries, keys]: the log of the mean attention, from each layer's log attention."""
    first = next(layers)
    total, heads = _log_sum_of_heads(first), first.shape[1]
    del first
    for layer in layers:
        total = torch.logaddexp(total, _log_sum_of_heads(layer))
        heads += layer.shape[1]
    return total - math.log(heads)


def labels_of(subject: Subject, window: Window, axis: str) -> Tensor:
    """The coordinate that the model was fed; for a model without it, the true one."""
    return window.coords[:, subject.axes.index(axis)] if subject.sees(axis) else window.true[axis]


def windows_at_once(subject: Subject) -> int:
    """A GPU wants few, large operations. On a CPU a batch gains nothing, and would only take memory."""
    return 1 if subject.device == "cpu" else max(1, _GPU_WEIGHTS // (subject.attention_shape[1] * subject.context**2))


@dataclass
class WindowOutputs:
    """What the pass gives of one window. Only what some measurement `needs` is filled in."""

    window: Window
    sizes: np.ndarray  # the bytes of text in each token
    log_attention: Tensor = field(init=False)  # a(i, j): [time, time]
    cache: KVCache | None = None
    losses: Tensor = field(init=False)  # of each token but the first


class WindowHooks(NamedTuple):
    """Measures one window: `layer` gets each log attention [heads, time, time], and `finish` gives the arrays."""

    finish: Callable[[WindowOutputs], Arrays]
    layer: Callable[[Tensor], None] | None = None


class WindowMeasurement(PerDocument):
    """A measurement that adds up over a document's windows. Those of the same text and labels share their pass."""

    def text(self, subject: Subject, document: HeldOutDocument) -> TokenStream:
        return document.load()

    def label_rule(self) -> tuple[str, str] | None:
        """An axis, and the rule whose labels are fed in place of the model's own."""
        return None

    def reads(self, number: int) -> bool:
        """Whether it reads a document's window of that number."""
        return True

    def reads_short_windows(self) -> bool:
        """Whether it also reads a short document, or the short end of one, which the attention analyses leave out."""
        return False

    def needs(self, subject: Subject) -> Literal["attention", "cache", "losses"] | None:
        """What the pass must give it. A KV cache comes with the attention. With None, the model is not run."""
        return "attention"

    def zeros(self, subject: Subject) -> Arrays:
        """The arrays of a document without windows, in the types in which they are kept."""
        raise NotImplementedError

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        """One window's share of those arrays."""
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
        measurements: list[WindowMeasurement] = [self, *others]
        read = _read_in_batches(subject, self._jobs(measurements, subject, documents))
        upcoming = next(read, None)
        for document in documents:
            zeros = [measurement.zeros(subject) for measurement in measurements]
            totals = [{key: values.astype(np.float64) for key, values in arrays.items()} for arrays in zeros]
            while upcoming and upcoming[0] is document:
                for total, measurement in zip(totals, measurements, strict=True):
                    for key, values in upcoming[1].get(measurement, {}).items():
                        total[key] += values
                upcoming = next(read, None)
            yield [{k: v.astype(z[k].dtype) for k, v in t.items()} for t, z in zip(totals, zeros, strict=True)]

    def _jobs(
        self, measurements: list["WindowMeasurement"], subject: Subject, documents: Sequence[HeldOutDocument]
    ) -> Iterator["_Job"]:
        for document in documents:
            text = self.text(subject, document)
            long_enough = len(document_windows(len(text), subject.context))
            for number, start in enumerate(range(0, len(text) - 1, subject.context)):  # one token predicts nothing
                chosen = [
                    m for m in measurements if m.reads(number) and (number < long_enough or m.reads_short_windows())
                ]
                if not chosen:
                    break
                stop = min(start + subject.context, len(text))
                window = subject.window(text, document.name, start, stop, self.label_rule())
                readers = {each: each.reader(subject, window) for each in chosen}
                yield _Job(document, WindowOutputs(window, text.sizes[start:stop]), readers)


class _Job(NamedTuple):
    document: HeldOutDocument
    outputs: WindowOutputs
    readers: dict[WindowMeasurement, WindowHooks]


def _read_in_batches(
    subject: Subject, jobs: Iterator[_Job]
) -> Iterator[tuple[HeldOutDocument, dict[WindowMeasurement, Arrays]]]:
    while batch := list(islice(jobs, windows_at_once(subject))):
        _run_model(subject, batch)
        while batch:
            document, outputs, readers = batch.pop(0)
            yield document, {measurement: reader.finish(outputs) for measurement, reader in readers.items()}
        del outputs, readers  # before the next batch needs the memory


def _run_model(subject: Subject, batch: list[_Job]) -> None:
    """Fill in each job's `outputs`. Short windows are padded at their end, which no earlier token can notice."""
    needs = {measurement.needs(subject) for job in batch for measurement in job.readers}
    windows = [job.outputs.window for job in batch]
    tokens = pad_sequence([window.tokens for window in windows], batch_first=True)
    last = torch.arange(tokens.shape[1])  # padding repeats the last coordinates, so that no distance is negative
    coords = torch.stack([window.coords[last.clamp(max=len(window.tokens) - 1)] for window in windows])
    lengths, cache = [len(window.tokens) for window in windows], KVCache("cache" in needs, "losses" in needs)

    def layers() -> Iterator[Tensor]:
        for attention in subject.log_attention_by_layer(tokens, coords, 0, cache):
            for row, (job, length) in enumerate(zip(batch, lengths, strict=True)):
                for reader in job.readers.values():
                    if reader.layer:
                        reader.layer(attention[row, :, :length, :length])
            yield attention

    if needs & {"attention", "cache"}:
        for row, (job, length, a) in enumerate(zip(batch, lengths, log_mean_attention(layers()), strict=True)):
            job.outputs.log_attention, job.outputs.cache = a[:length, :length], cache.of_window(row)
            _require_numbers(subject, job, a[:length, 0])  # a softmax spreads a NaN over its row
    if "losses" in needs:
        losses = subject.token_losses(tokens, coords) if cache.losses is None else cache.losses
        for job, length, own in zip(batch, lengths, losses.cpu(), strict=True):
            job.outputs.losses = own[: length - 1]
            _require_numbers(subject, job, job.outputs.losses)


def _require_numbers(subject: Subject, job: _Job, values: Tensor) -> None:
    if values.isnan().any():
        raise HropeError(
            f"The logits of {subject.name} are NaN in the document {job.document.name}, so it has no score. "
            "Mend its encoding, or leave it out of runs=."
        )
