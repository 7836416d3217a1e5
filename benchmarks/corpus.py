"""hrope-prepare on synthetic prose: throughput, growth with size, and the memory of all its processes.

`python -m benchmarks.corpus <folder>` sets this code against another checkout, in turns.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.harness import Finding

_VOCABULARY = 300_000  # drawn so that new words keep coming at about the rate of web text


def _sentences() -> Iterator[str]:
    rng = np.random.default_rng(0)
    syllables = np.array(
        [c + v for c in ("", *"bcdfghklmnprstvw", "st", "th") for v in ("a", "e", "i", "o", "u", "er", "an")]
    )
    parts = syllables[rng.integers(len(syllables), size=(_VOCABULARY, 5))].tolist()
    words = np.array(
        ["".join(row[: 1 + int(np.log10(rank + 1) / 1.5)]) for rank, row in enumerate(parts)], dtype=object
    )
    while True:
        drawn = words[(_VOCABULARY ** rng.random(100_000) ** 1.3).astype(int) - 1]
        drawn[rng.random(len(drawn)) < 0.05] += ","
        for sentence in np.split(drawn, np.cumsum(rng.integers(6, 36, 4000)))[:-1]:
            yield " ".join(sentence).capitalize().rstrip(",") + "."


def _write_prose(path: Path, megabytes: int) -> None:
    sentences = _sentences()
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            paragraphs = (" ".join(next(sentences) for _ in range(1 + n % 5)) for n in range(15))
            file.write(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")


def _resident_bytes(pid: int) -> int:
    """Of a process and its children together, as `ps` sees them."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,rss="], capture_output=True, check=True).stdout
    rows = [list(map(int, line.split())) for line in table.splitlines()]
    return 1024 * sum(rss for own, parent, rss in rows if pid in (own, parent))


def _prepare(path: Path, checkout: Path = Path(__file__).parents[1]) -> tuple[float, int]:
    arguments = [
        "corpus=text",
        f"corpus.path={path}",
        "scale=laptop",
        "corpus.max_tokens=null",
        f"cache_dir={path.parent}",
    ]
    command = [sys.executable, "-c", "from hrope.cli.commands import prepare; prepare()", *arguments]
    shutil.rmtree(path.parent / "stores", ignore_errors=True)
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=checkout
    ) as process:
        while process.poll() is None:
            peak = max(peak, _resident_bytes(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.4)
        if process.returncode:
            raise RuntimeError(process.communicate()[1])
    return time.perf_counter() - started, peak


def run(scratch: Path) -> Iterator[Finding]:
    seconds = {}
    for megabytes in (20, 200):
        _write_prose(scratch / "prose.jsonl", megabytes)
        seconds[megabytes], peak = _prepare(scratch / "prose.jsonl")
        what = f"Preparing {megabytes} MB of prose, the whole command"
        yield Finding(f"{what}: MB a second", [megabytes / seconds[megabytes]], low=1)
        yield Finding(f"{what}: peak GB of all processes", [peak / 1e9], high=1.5)
    yield Finding("Time for 200 MB over that for 20 MB", [seconds[200] / seconds[20]], high=10)

    sentences, line = _sentences(), scratch / "line.txt"
    words = " ".join(next(sentences) for _ in range(250_000)).replace(".", "").replace(",", "")
    for megabytes in (5, 20):
        line.write_text((words * 2)[: megabytes * 1_000_000])
        seconds[megabytes], peak = _prepare(line)
    detail = f"{seconds[20]:.0f} s, {peak / 1e9:.2f} GB"
    yield Finding(
        "One line without punctuation: time for 20 MB over 5 MB", [seconds[20] / seconds[5]], high=4, detail=detail
    )
    line.write_text(words * 4)
    took, peak = _prepare(line)
    yield Finding("Seconds for one line above the size limit of a document", [took], detail=f"{peak / 1e9:.2f} GB")


def against(other: Path, scratch: Path) -> Iterator[Finding]:
    for megabytes, rounds in ((20, 5), (200, 1)):
        _write_prose(path := scratch / "prose.jsonl", megabytes)
        speeds = [_prepare(path, checkout=other)[0] / _prepare(path)[0] for _ in range(rounds)]
        yield Finding(f"Preparing {megabytes} MB of prose: speed over {other.name}", speeds, low=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*against(Path(sys.argv[1]), Path(folder)), sep="\n")
