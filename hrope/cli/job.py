"""One training job, in this process or in processes of its own.

Run as a module, this is one such process: python -m hrope.cli.job <folder> <parent> <threads>
"""

import json
import os
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from data_modules.base import HropeError
from data_modules.waiting import when_orphaned
from hrope.cli.console import show_messages
from hrope.config import TrainSettings
from hrope.training.job import train
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome

if TYPE_CHECKING:
    from hrope.runs.run import Run

SETTINGS_FILE = "settings.json"


def probe(run: "Run") -> dict[str, float]:
    """The well's depth for the metrics. Training may not import the analyses, so it is handed this."""
    from hrope.analyses.probe import probe_well

    return probe_well(run)


def run_alone(settings: TrainSettings) -> int:
    from hrope.cli.processes import launch, ranks_to_start

    alone = ranks_to_start(TrainerOptions.of(settings)) == 0
    outcome = train(settings, probe) if alone else launch(settings)[0]
    if outcome.status == "failed":
        raise HropeError(outcome.detail)
    if outcome.status != "skipped":
        show_messages().info("%s: %s", outcome.status.capitalize(), outcome.detail)
    return outcome.exit_code


def serve_job(folder: Path, parent: int, threads: int) -> NoReturn:
    """Train with the settings in `folder`, leave the outcome there, and end the process."""
    outcome = Outcome("failed", "the job ended unexpectedly", 1)
    try:
        show_messages()
        when_orphaned(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))
        import torch

        torch.set_num_threads(threads)
        outcome = train(TrainSettings.model_validate_json((folder / SETTINGS_FILE).read_bytes()), probe)
    except HropeError as error:
        outcome = Outcome("failed", str(error), 1)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("failed", f"{type(error).__name__}: {error}", 1)
    finally:
        try:
            (folder / f"{os.getpid()}.json").write_text(json.dumps(asdict(outcome)))
            sys.stdout.flush()
        finally:
            os._exit(outcome.exit_code)  # a forked process must not run its parent's clean-up


if __name__ == "__main__":
    sys.path.append(str(Path.cwd()))
    serve_job(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
