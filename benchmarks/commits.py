"""Run commands on earlier commits of hrope, to compare with them. This needs the git history."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
FIRST_RELEASE, SECOND_RELEASE = "a2451b1", "8d00390"


def checkout(commit: str, scratch: Path) -> Path:
    subprocess.run(["git", "archive", "--output", scratch / f"{commit}.tar", commit], cwd=ROOT, check=True)
    shutil.unpack_archive(scratch / f"{commit}.tar", scratch / commit)
    return scratch / commit


def run_in(code: Path, *command: object) -> tuple[float, int, str]:
    """Run a command on that copy of hrope: the seconds, the peak memory of all its processes, and what it printed."""
    environment, peak = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{ROOT / 'tests'}"}, 0
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, command)), cwd=code, env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is looked at
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(printed)
    return time.perf_counter() - started, peak, printed
