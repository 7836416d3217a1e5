"""Run the benchmarks and print a Markdown table. Let nothing else use the machine meanwhile."""

import argparse
import platform
import tempfile
from importlib import import_module
from pathlib import Path

from joblib import cpu_count

BENCHMARKS = {
    "startup": "benchmarks.startup",
    "step": "benchmarks.step",
    "encodings": "benchmarks.encodings",
    "recipe": "benchmarks.recipe",
    "loop": "benchmarks.loop",
    "sweep": "benchmarks.sweep",
    "attention": "benchmarks.attention",
    "analyses": "benchmarks.analyses",
    "study": "benchmarks.study",
    "demo": "benchmarks.demo",
    "explorer": "benchmarks.explorer",
    "graft": "benchmarks.graft",
    "geometry": "benchmarks.geometry",
    "corpus": "benchmarks.corpus",
    "calibration": "benchmarks.calibration",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"unknown: {', '.join(unknown)}. Choices: {', '.join(BENCHMARKS)}")
    print(
        f"{platform.platform()}, {cpu_count()} cores\n\n| What | Measured | Target | Met |\n| --- | --- | --- | --- |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            for finding in import_module(BENCHMARKS[name]).run(Path(scratch)):
                print(finding, flush=True)


if __name__ == "__main__":
    main()
