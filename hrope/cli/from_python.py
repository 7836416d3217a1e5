"""Run `train.py -m` for `hrope.train`, in a new interpreter.

The caller may be a notebook, with threads, a GPU context and signal handlers of its own, so it must not be forked.
"""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hrope.cli.arguments import command, parse_arguments
from hrope.cli.train import train
from hrope.core.errors import HropeError
from hrope.core.processes import end_with

_ERRORS_FILE, _FOLDERS_FILE = "errors.txt", "folders.json"


def train_in_child(overrides: Sequence[str]) -> list[Path]:
    """Train while showing the command's output, and return each job's folder."""
    for override in overrides:
        if re.search(r"\b__main__\.|^encoding=(?!null$)\w+$", str(override)):
            raise HropeError(
                f"{override} names no module, but a run must be able to import its code from a "
                "file. In a notebook, begin its cell with the line `%%writefile my_ideas.py`, put its imports into "
                "that cell too, and name it as in 'encoding=my_ideas.MyBias'."
            )
        if not isinstance(override, str):
            raise HropeError(f"Each setting is a string of its own, as in 'seed=0,1', but one is {override!r}.")
    if flags := parse_arguments(list(overrides)).flags:
        raise HropeError(f"{flags[0]} is for the command train.py. hrope.train takes settings, such as 'seed=0,1'.")
    # Jupyter sets FORCE_COLOR, under which progress bars would be drawn as if the pipe were a terminal.
    environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory() as scratch:
        with subprocess.Popen(
            [sys.executable, "-uP", "-c", f"from {__name__} import main; main()", scratch, *overrides],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            encoding="utf-8", errors="replace", env=environment, start_new_session=True,
        ) as child:  # fmt: skip
            try:
                _relay(child)
            except KeyboardInterrupt:
                child.terminate()  # its jobs save before they stop
                _relay(child)
                raise
            finally:
                child.terminate()  # after a second interrupt, this ends any job that hangs
        errors, folders = Path(scratch, _ERRORS_FILE), Path(scratch, _FOLDERS_FILE)
        if child.returncode:
            cause = errors.read_text("utf-8").strip() if errors.exists() else ""
            raise HropeError(cause or f"Training ended with the code {child.returncode}. Its output above says why.")
        return list(map(Path, json.loads(folders.read_bytes())))


def _relay(child: "subprocess.Popen[str]") -> None:
    for line in child.stdout or ():
        print(line, end="", flush=True)
    child.wait()


@command
def main(argv: list[str]) -> int:
    """The child, which leaves its error messages and the runs' folders in the folder that it is given first."""
    from hrope.training.plan import plan_job

    end_with(os.getppid())
    errors = logging.FileHandler(Path(argv[0], _ERRORS_FILE), encoding="utf-8")
    errors.setLevel(logging.ERROR)
    (log := logging.getLogger("hrope")).addHandler(errors)
    code, jobs = train(parse_arguments(["-m", *argv[1:]]))
    if not code:
        log.setLevel(logging.ERROR)  # each job has already given its warnings
        kept = [job for job in jobs if not job.trainer.get("fast_dev_run")] * (not any(job.dry_run for job in jobs))
        Path(argv[0], _FOLDERS_FILE).write_text(json.dumps([str(plan_job(job).folder.resolve()) for job in kept]))
    return code
