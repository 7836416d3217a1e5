"""Where in a window a boundary can be edited, and the attention after such an edit."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from data_modules.base import derive_rng
from data_modules.heldout import Window
from hrope.analyses.attention import labels_of, log_mean_attention
from hrope.analyses.subject import Subject
from hrope.model.capture import Prefix
from hrope.positions.edits import set_displacement

SHORTEST_PART = 16


@dataclass(frozen=True)
class Site:
    """The earlier part is the tokens `start` to `at`, the later part `at` to `stop`."""

    start: int
    at: int
    stop: int

    def across(self, later_rows: Tensor) -> Tensor:
        """The mean over later queries and earlier keys. later_rows: [..., queries from `at`, keys]"""
        return later_rows[..., : self.stop - self.at, self.start : self.at].mean(dim=(-2, -1))

    def within(self, later_rows: Tensor) -> Tensor:
        """The mean over the same queries' pairs inside their own part."""
        size = self.stop - self.at
        return later_rows[..., :size, self.at : self.stop].tril(-1).sum(dim=(-2, -1)) / (size * (size - 1) / 2)


def restarts_of(subject: Subject, window: Window, axis: str) -> list[int]:
    """The tokens at which a nested sentence index begins again. After a one-sentence paragraph it does not change."""
    if axis != "sentence":
        return []
    first = (window.true["sentence"] == 0) & (labels_of(subject, window, axis) == 0)
    return (((window.true["paragraph"].diff() != 0) & first[1:]).nonzero().flatten() + 1).tolist()


def find_sites(labels: Tensor, restarts: list[int], kind: str) -> list[Site]:
    """For `merge`, the boundaries between long enough segments; for `split`, the middles of long enough ones."""
    edges = sorted({0, *(labels.diff().nonzero().flatten() + 1).tolist(), *restarts, len(labels)})
    if kind == "split":
        sites = [Site(start, (start + stop) // 2, stop) for start, stop in pairwise(edges)]
    else:
        triples = zip(edges, edges[1:], edges[2:], strict=False)
        sites = [Site(start, at, stop) for start, at, stop in triples if labels[at] > labels[at - 1]]
    return [site for site in sites if min(site.at - site.start, site.stop - site.at) >= SHORTEST_PART]


def choose_sites(subject: Subject, window: Window, axis: str, kind: str, most: int) -> list[Site]:
    """A seeded choice. A smaller `most` gives the first of a larger one's."""
    sites = find_sites(labels_of(subject, window, axis), restarts_of(subject, window, axis), kind)
    order = derive_rng(subject.seed, kind, window.document, window.start).permutation(len(sites))
    return [sites[index] for index in order[:most]]


class Editor:
    """Edits of one window. The tokens before an edit cannot notice it, so only the later ones are run again."""

    def __init__(self, subject: Subject, window: Window, axis: str, stop: int | None = None) -> None:
        self.subject, self.axis = subject, axis
        self.tokens, self.coords = window.tokens[:stop], window.coords[:stop]
        self._restarts = restarts_of(subject, window, axis)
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
