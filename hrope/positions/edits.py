"""Fake merges and splits: edits of one coordinate that leave the tokens and the other axes alone."""

from torch import Tensor

DISPLACEMENT_AFTER = {"merge": 0, "split": 1}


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
