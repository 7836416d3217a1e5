"""The edits that an analysis makes in a window, and the attention after each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from data_modules.heldout import Window
from hrope.core.seeds import derive_rng
from hrope.evaluation.attention import labels_of, log_mean_attention, windows_at_once
from hrope.model.capture import KVCache
from hrope.model.subject import Subject
from hrope.positions.edits import Site, find_restarts, find_sites, set_displacement


def choose_sites(subject: Subject, window: Window, axis: str, kind: str, most: int) -> list[Site]:
    """Up to `most` places for a merge or a split, drawn by the seed. Raising `most` keeps the earlier ones."""
    labels = labels_of(subject, window, axis)
    sites = find_sites(labels, find_restarts(axis, labels, window.true), kind)
    order = derive_rng(subject.seed, kind, window.document, window.start).permutation(len(sites))
    return [sites[index] for index in order[:most]]


class Editor:
    """Edits of one window. The tokens before an edit cannot notice it, so only the later ones are run again.

    `cache` is what the pass over the unedited window has left.
    """

    def __init__(
        self, subject: Subject, window: Window, axis: str, cache: KVCache | None, stop: int | None = None
    ) -> None:
        self.subject, self.axis, self._cache = subject, axis, cache
        self.tokens, self.coords = window.tokens[:stop], window.coords[:stop]
        self._restarts = find_restarts(axis, labels_of(subject, window, axis), window.true)

    def edited(self, at: int, displacements: list[int], stop: int | None = None) -> Iterator[Tensor]:
        """By layer, [displacements, heads, queries from `at` to `stop`, keys]."""
        column = self.subject.axes.index(self.axis)
        until = next((restart for restart in self._restarts if restart > at), None)
        coords = torch.stack([set_displacement(self.coords[:stop], column, at, d, until) for d in displacements])
        return self.subject.log_attention_by_layer(self.tokens[:stop], coords, at, self._cache)

    def log_attention(self, at: int, displacements: list[int]) -> Iterator[Tensor]:
        """a(i, j) of the queries from `at`, in batches that take no more memory than those of whole windows."""
        room = windows_at_once(self.subject) * self.subject.context**2
        size = max(1, room // ((len(self.tokens) - at) * len(self.tokens)))
        for first in range(0, len(displacements), size):
            yield log_mean_attention(self.edited(at, displacements[first : first + size]))
