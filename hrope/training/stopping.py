"""Turn a signal into a request that the training loop answers between two steps."""

import signal
import threading
from typing import Any

import torch
from torch import distributed

from data_modules.waiting import STOP_SIGNALS


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}
        self._group: Any = None

    def listen(self) -> None:
        """Also replaces Lightning's handler, which would leave without saving."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous.setdefault(number, signal.signal(number, self._record))

    def _record(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number

    def __enter__(self) -> "StopRequest":
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def agreed(self) -> bool:
        """Whether any process was asked to stop. All must stop at the same step."""
        if not distributed.is_available() or not distributed.is_initialized():
            return bool(self.signal)
        if self._group is None:
            self._group = distributed.new_group(backend="gloo")  # on the host, so that no GPU waits
        highest = torch.tensor(self.signal)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX, self._group)
        self.signal = self.signal or int(highest)
        return bool(highest)
