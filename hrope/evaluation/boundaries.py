"""The edits that an analysis makes in a window, and the attention after each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from data_modules.heldout import Window
from hrope.core.seeds import derive_rng
from hrope.evaluation.attention import labels_of, log_mean_attention
from hrope.model.capture import Prefix
from hrope.model.subject import Subject
from hrope.positions.edits import Site, find_restarts, find_sites, set_displacement


def choose_sites(subject: Subject, window: Window, axis: str, kind: str, most: int) -> list[Site]:
    """Up to `most` places for a merge or a split, drawn by the seed. Raising `most` keeps the earlier ones."""
    labels = labels_of(subject, window, axis)
    sites = find_sites(labels, find_restarts(axis, labels, window.true), kind)
    order = derive_rng(subject.seed, kind, window.document, window.start).permutation(len(sites))
    return [sites[index] for index in order[:most]]


class Editor:
    """Edits of one window. The tokens before an edit cannot notice it, so only the later ones are run again."""

    def __init__(self, subject: Subject, window: Window, axis: str, stop: int | None = None) -> None:
        self.subject, self.axis = subject, axis
        self.tokens, self.coords = window.tokens[:stop], window.coords[:stop]
        self._restarts = find_restarts(axis, labels_of(subject, window, axis), window.true)
        self._prefix = Prefix()

    def unedited(self) -> Iterator[Tensor]:
        """The attention by layer. Run it to its end before any edit: it leaves the keys and values behind."""
        return self.subject.attention_by_layer(self.tokens, self.coords[None], 0, self._prefix)

    def prepare(self, at: int) -> None:
        """In place of `unedited`, where only an edit at `at` will follow."""
        for _ in self.subject.attention_by_layer(self.tokens[:at], self.coords[None, :at], 0, self._prefix):
            pass

    def edited(self, at: int, displacements: list[int], stop: int | None = None) -> Iterator[Tensor]:
        """By layer, [displacements, heads, queries from `at` to `stop`, keys]."""
        column = self.subject.axes.index(self.axis)
        until = next((restart for restart in self._restarts if restart > at), None)
        coords = torch.stack([set_displacement(self.coords[:stop], column, at, d, until) for d in displacements])
        return self.subject.attention_by_layer(self.tokens[:stop], coords, at, self._prefix)

    def log_attention(self, at: int, displacements: list[int]) -> Iterator[Tensor]:
        """a(i, j) of the queries from `at`, in batches no larger than one layer's attention over a full window."""
        size = max(1, self.subject.context**2 // ((len(self.tokens) - at) * len(self.tokens)))
        for first in range(0, len(displacements), size):
            yield log_mean_attention(self.edited(at, displacements[first : first + size]))
