import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from helpers import wait_for
from hrope.core import devices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")


def test_spare_threads_are_parked_only_while_others_use_the_cores_and_change_no_result(monkeypatch):
    """The machine's load is mocked, and OpenMP is real."""
    load, matrix = SimpleLoad(), torch.randn(300, 3000)
    monkeypatch.setattr(devices, "_seconds_of_others", load.seconds)
    monkeypatch.setattr(devices, "_SAMPLE_SECONDS", 0.02)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})

    def work():
        torch.set_num_threads(2)
        alone, before = (matrix @ matrix.T).sum(), threading.active_count()
        with devices.sharing_cores():
            load.cores = 1
            wait_for(lambda: threading.active_count() == before + 3, 10)
            assert (matrix @ matrix.T).sum() == alone
            load.cores = 0
            wait_for(lambda: threading.active_count() == before + 1, 10)
            load.cores = 1
            wait_for(lambda: threading.active_count() == before + 3, 10)
        assert threading.active_count() == before
        monkeypatch.setenv("OMP_WAIT_POLICY", "active")
        with devices.sharing_cores():
            assert threading.active_count() == before

    try:
        with ThreadPoolExecutor(1) as own:  # its OpenMP pool ends with it, so that later tests can fork
            own.submit(work).result()
    finally:
        torch.set_num_threads(1)


class SimpleLoad:
    cores, total, then = 0, 0.0, 0.0

    def seconds(self, _):
        now = time.monotonic()
        self.total, self.then = self.total + self.cores * (now - self.then), now
        return self.total


def test_the_time_of_others_counts_the_given_cores_and_leaves_out_our_own(monkeypatch):
    rows = [(1, 0.2, 0.3), (5, 0, 0), (0.4, 0, 0.1)]
    times = [SimpleNamespace(user=user, nice=nice, system=system, idle=70) for user, nice, system in rows]
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: times)
    monkeypatch.setattr("time.process_time", lambda: 0.5)
    assert devices._seconds_of_others({0, 2}) == pytest.approx(1.5)
