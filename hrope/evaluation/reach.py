"""Run a model beyond its training length, where its encoding may run out of positions or give NaN."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from hrope.evaluation.rows import Flag, ResultRow
from hrope.evaluation.study import Study
from hrope.model.subject import Subject

AnySubject = TypeVar("AnySubject", bound=Subject)

# A measurement stores the number of a fault, or 0 for none.
NO_POSITIONS = 1
NOT_FINITE = 2
FAULTS = {
    NO_POSITIONS: Flag("no_positions", "the encoding has no positions that far"),
    NOT_FINITE: Flag("not_finite", "the model's logits are not finite that far"),
}


def attempt(subject: AnySubject, length: int, compute: Callable[[AnySubject], Tensor]) -> tuple[Tensor, int]:
    """Return what `compute` gives for a text of `length` tokens, and any fault that makes the result meaningless."""
    is_beyond = length > subject.context
    if length > (subject.traits.position_limit or length):
        return torch.empty(0), NO_POSITIONS
    if is_beyond and subject.device != "cpu" and subject.traits.indexes_a_table:
        subject = _on_the_cpu(subject)  # type: ignore[arg-type]
    try:
        result = compute(subject)
    except Exception as error:  # a user's encoding may run out in any way
        if not is_beyond or isinstance(error, MemoryError) or "memory" in str(error):
            raise
        return torch.empty(0), NO_POSITIONS
    return result, 0 if result.isfinite().all() else NOT_FINITE


def long_losses(subject: Subject, tokens: Tensor, coords: Tensor) -> tuple[Tensor, int]:
    """The loss of each token of a text that may be too long for the model, and any fault."""
    return attempt(subject, len(tokens), lambda model: model.token_losses(tokens, coords))


@lru_cache(maxsize=1)
def _on_the_cpu(subject: AnySubject) -> AnySubject:
    """A copy of a model on the CPU. On a GPU, an index beyond the end of a table would end the process."""
    twin = copy.copy(subject)  # without its weights, which it reads again
    twin.device = "cpu"
    return twin


def without_faulty(study: Study, rows: Iterable[ResultRow], fault_of: Callable[[Subject], int]) -> Iterator[ResultRow]:
    """Withhold each result in which any run has a fault, even in a single document, and give the cause."""
    for row in rows:
        faults = {run.name: fault_of(run) for group in row.groups for run in group.subjects}
        for name, fault in faults.items():
            if fault == NOT_FINITE:
                study.notify(f"The logits of {name} are not finite on some long inputs, so it has no score on those.")
        worst = max(faults.values())
        yield row.withheld(FAULTS[worst]) if worst else row
