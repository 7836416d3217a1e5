"""Run the benchmarks and print a Markdown table. Let nothing else use the machine meanwhile."""

import argparse
import platform
import tempfile
from importlib import import_module
from pathlib import Path

from joblib import cpu_count

BENCHMARKS = (
    *("startup", "step", "blocks", "encodings", "recipe", "precision", "loop", "sweep", "generation", "attention"),
    *("study", "explorer", "graft", "geometry", "corpus", "calibration"),
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"unknown: {', '.join(unknown)}. Choices: {', '.join(BENCHMARKS)}")
    print(
        f"{platform.platform()}, {cpu_count()} cores\n\n| What | Measured | Target | Met |\n| --- | --- | --- | --- |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            for finding in import_module(f"benchmarks.{name}").run(Path(scratch)):
                print(finding, flush=True)


if __name__ == "__main__":
    main()
