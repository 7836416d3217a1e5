"""Fake merges and splits: where they can be made, and how. They change one coordinate, and leave the tokens alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from hrope.core.errors import HropeError

DISPLACEMENT_AFTER = {"merge": 0, "split": 1}
SHORTEST_PART = 16


def set_displacement(coords: Tensor, column: int, at: int, displacement: int, until: int | None = None) -> Tensor:
    """A copy of coords [time, axes] in which token `at` lies `displacement` beyond the token before it.

    Later tokens move along, so that every other boundary keeps its size. A nested index is
    moved only as far as its next restart. Give that as `until` if known: one from 0 to 0 cannot be seen.
    """
    labels = coords[:until, column]
    restarts = (labels[at:].diff() < 0).nonzero()
    stop = at + 1 + int(restarts[0]) if len(restarts) else len(labels)
    edited = coords.clone()
    edited[at:stop, column] += displacement - (labels[at] - labels[at - 1])
    return edited


def edit_boundary(kind: str, coords: Tensor, column: int, at: int, enclosing: Tensor | None = None) -> Tensor:
    """A merge or a split that a user asks for. It does not reach beyond a change of the `enclosing` labels."""
    if coords.ndim != 2 or not 0 < at < len(coords):
        raise HropeError(
            f"A {kind} takes coords [time, axes], and an `at` from 1 to time - 1; not {list(coords.shape)} and {at}."
        )
    restarts = [] if enclosing is None else (enclosing.diff().nonzero().flatten() + 1).tolist()
    steps = coords[:, column].diff()
    if at in restarts or steps[at - 1] < 0:
        raise HropeError(f"The index begins again at token {at}, with a new paragraph, so it has no {kind} there.")
    if kind == "split" and steps[at - 1] > 0:
        raise HropeError(f"There is already a boundary before token {at}.")
    if kind == "merge" and steps[at - 1] == 0:
        places = ", ".join(map(str, ((steps > 0).nonzero().flatten() + 1)[:30].tolist())) or "none"
        raise HropeError(f"There is no boundary before token {at}. The tokens that have one: {places}.")
    return set_displacement(coords, column, at, DISPLACEMENT_AFTER[kind], next((r for r in restarts if r > at), None))


@dataclass(frozen=True)
class Site:
    """A place for an edit. The earlier part is the tokens `start` to `at`, the later part `at` to `stop`."""

    start: int
    at: int
    stop: int

    def box(self, later_rows: Tensor) -> Tensor:
        """The later part's queries by the earlier part's keys. later_rows: [..., queries from `at`, keys]"""
        return later_rows[..., : self.stop - self.at, self.start : self.at]

    def across(self, later_rows: Tensor) -> Tensor:
        """The mean over the pairs of a query in the later part and a key in the earlier one."""
        return self.box(later_rows).mean(dim=(-2, -1))

    def within(self, later_rows: Tensor) -> Tensor:
        """The mean over the pairs of a query and an earlier key that both lie in the later part."""
        size = self.stop - self.at
        return later_rows[..., :size, self.at : self.stop].tril(-1).sum(dim=(-2, -1)) / (size * (size - 1) / 2)


def find_restarts(axis: str, labels: Tensor, true: Mapping[str, Tensor]) -> list[int]:
    """The tokens at which a nested sentence index begins again. After a one-sentence paragraph it does not change."""
    if axis != "sentence":
        return []
    first = (true["sentence"] == 0) & (labels == 0)
    return (((true["paragraph"].diff() != 0) & first[1:]).nonzero().flatten() + 1).tolist()


def find_sites(labels: Tensor, restarts: list[int], kind: str) -> list[Site]:
    """For `merge`, the boundaries between long enough segments; for `split`, the middles of long enough ones."""
    edges = sorted({0, *(labels.diff().nonzero().flatten() + 1).tolist(), *restarts, len(labels)})
    if kind == "split":
        sites = [Site(start, (start + stop) // 2, stop) for start, stop in pairwise(edges)]
    else:
        triples = zip(edges, edges[1:], edges[2:], strict=False)
        sites = [Site(start, at, stop) for start, at, stop in triples if labels[at] > labels[at - 1]]
    return [site for site in sites if min(site.at - site.start, site.stop - site.at) >= SHORTEST_PART]
