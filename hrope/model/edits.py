"""Merges and splits of segments: where they can be made, and how. They change one axis, and not the tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from hrope.core.errors import HropeError

DISPLACEMENT_AFTER = {"merge": 0, "split": 1}  # by kind of edit, the step of the coordinate that it leaves
SHORTEST_PART = 16  # the tokens that an analysis needs on each side of an edit


def _indices_after(marks: Tensor) -> list[int]:
    """Given a value for each pair of neighbouring tokens, return the later token of each pair that is not zero."""
    return (marks.nonzero().flatten() + 1).tolist()


def set_displacement(coords: Tensor, column: int, at: int, displacement: int, until: int | None = None) -> Tensor:
    """Return a copy of coords [time, axes] in which token `at` lies `displacement` beyond the token before it.

    Later tokens move along, so that every other boundary keeps its size. A nested index moves only as far as its
    next restart. Give that restart as `until` if it is known, because a restart from 0 to 0 leaves no trace.
    """
    labels = coords[:until, column]
    restarts = _indices_after(labels[at:].diff() < 0)
    stop = at + restarts[0] if restarts else until
    edited = coords.clone()
    edited[at:stop, column] += displacement - (labels[at] - labels[at - 1])
    return edited


def edit_boundary(kind: str, coords: Tensor, column: int, at: int, enclosing: Tensor | None = None) -> Tensor:
    """Check and make a merge or a split that a user asks for. The edit ends where the `enclosing` labels change."""
    if coords.ndim != 2 or not 0 < at < len(coords):
        raise HropeError(
            f"A {kind} takes coords [time, axes], and an `at` from 1 to time - 1; not {list(coords.shape)} and {at}."
        )
    restarts = [] if enclosing is None else _indices_after(enclosing.diff())
    steps = coords[:, column].diff()
    if at in restarts or steps[at - 1] < 0:
        raise HropeError(f"The index begins again at token {at}, with a new paragraph, so it has no {kind} there.")
    if kind == "split" and steps[at - 1] > 0:
        raise HropeError(f"There is already a boundary before token {at}.")
    if kind == "merge" and steps[at - 1] == 0:
        places = ", ".join(map(str, _indices_after(steps > 0)[:30])) or "none"
        raise HropeError(f"There is no boundary before token {at}. The tokens that have one: {places}.")
    until = next((restart for restart in restarts if restart > at), None)
    return set_displacement(coords, column, at, DISPLACEMENT_AFTER[kind], until)


@dataclass(frozen=True)
class Site:
    """A place for an edit. The earlier part is the tokens `start` to `at`, the later part `at` to `stop`."""

    start: int
    at: int
    stop: int

    def box(self, later_rows: Tensor) -> Tensor:
        """Cut [..., queries from `at`, keys] down to the later part's queries and the earlier part's keys."""
        return later_rows[..., : self.stop - self.at, self.start : self.at]

    def across(self, later_rows: Tensor) -> Tensor:
        """Return the mean over the pairs of a query in the later part and a key in the earlier one."""
        return self.box(later_rows).mean(dim=(-2, -1))

    def within(self, later_rows: Tensor) -> Tensor:
        """Return the mean over the pairs of a query and an earlier key that both lie in the later part."""
        size = self.stop - self.at
        return later_rows[..., :size, self.at : self.stop].tril(-1).sum(dim=(-2, -1)) / (size * (size - 1) / 2)


def find_restarts(axis: str, labels: Tensor, true: Mapping[str, Tensor]) -> list[int]:
    """Return the tokens at which a nested sentence index restarts, even where it goes from 0 to 0."""
    if axis != "sentence":
        return []
    first = (true["sentence"] == 0) & (labels == 0)
    return _indices_after((true["paragraph"].diff() != 0) & first[1:])


def find_sites(labels: Tensor, restarts: list[int], kind: str) -> list[Site]:
    """Return the sites with enough tokens on both sides: boundaries for a merge, middles of segments for a split."""
    edges = sorted({0, *_indices_after(labels.diff()), *restarts, len(labels)})
    if kind == "split":
        sites = [Site(start, (start + stop) // 2, stop) for start, stop in pairwise(edges)]
    else:
        triples = zip(edges, edges[1:], edges[2:], strict=False)
        sites = [Site(start, at, stop) for start, at, stop in triples if labels[at] > labels[at - 1]]
    return [site for site in sites if min(site.at - site.start, site.stop - site.at) >= SHORTEST_PART]
