"""Map over batches of documents in several processes, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Protocol, TypeVar

_BATCH_CHARS = 500_000
_INLINE_BATCHES = 6  # a small corpus is done before a worker would have started


class Sized(Protocol):
    @property
    def size(self) -> int: ...


Item = TypeVar("Item", bound=Sized)
Result = TypeVar("Result")


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += item.size + 100
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def map_batches(
    function: Callable[[list[Item]], Result], items: Iterable[Item], workers: int | None
) -> Generator[Result, None, None]:
    from joblib import cpu_count
    from joblib.externals.loky import get_reusable_executor

    workers = workers or min(cpu_count(), 8)
    batches = _batches(items)
    yield from map(function, islice(batches, _INLINE_BATCHES if workers > 1 else None))
    pending: deque[Future[Result]] = deque()
    for batch in batches:
        # Idle workers leave by themselves, also after their parent was killed.
        pending.append(get_reusable_executor(workers, timeout=5).submit(function, batch))
        if len(pending) > 2 * workers:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
