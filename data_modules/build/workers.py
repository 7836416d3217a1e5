"""Map over batches of documents in several processes, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain, islice
from typing import Protocol, TypeVar

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from hrope.core.processes import serve

_BATCH_CHARS = 500_000
_FEW_BATCHES = 6  # a smaller corpus is done before a worker would have started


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


class Pool:
    """Worker processes that start when there proves to be enough work, and end with the block."""

    def __init__(self, workers: int | None) -> None:
        self._workers = workers or min(cpu_count(), 8)
        self._executor: ProcessPoolExecutor | None = None

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)

    def begin(self, function: Callable[[str], Result], text: str) -> Callable[[], Result]:
        """Start a call in a worker, if there are any. The returned function gives its result."""
        return partial(function, text) if self._executor is None else self._executor.submit(function, text).result

    def map(self, function: Callable[[list[Item]], Result], items: Iterable[Item]) -> Iterator[Result]:
        batches = _batches(items)
        if self._executor is None:
            ahead = list(islice(batches, _FEW_BATCHES))
            batches = chain(ahead, batches)
            if self._workers == 1 or len(ahead) < _FEW_BATCHES:
                yield from map(function, batches)
                return
            self._executor = ProcessPoolExecutor(self._workers, initializer=serve, initargs=(os.getpid(),))
        pending: deque[Future[Result]] = deque()
        for batch in batches:
            pending.append(self._executor.submit(function, batch))
            if len(pending) > 2 * self._workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
