"""Training and the analyses, for notebooks and scripts."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.figure import Figure

from hrope.analyses import NAMES, analysis_class, choose_analyses
from hrope.cli.arguments import key_of, parse_arguments
from hrope.cli.compose import compose, train_settings
from hrope.cli.train import ERRORS_FILE, FOLDERS_FILE
from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError, log
from hrope.core.settings import parse_settings
from hrope.evaluation.engine import Results, evaluate
from hrope.report.attention import shown_in_notebooks
from hrope.report.sections import sections
from hrope.runs.run import Run, load_run

if TYPE_CHECKING:
    from data_modules.datamodule import CorpusDataModule
    from hrope.training.module import LanguageModel

Runs = str | Path | Run | Sequence[str | Path | Run] | None
Analyses = str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None


# The keys of `train.py` that describe its Trainer and its run folder.
_TRAINER_KEYS = {
    "checkpoint_every",
    "dry_run",
    "evaluation",
    "log_every",
    "logger",
    "probe_documents",
    "run_root",
    "snapshots",
    "tag",
    "trainer",
    "validate_every",
}


def train(*overrides: str) -> list[Run]:
    """Train every combination of the listed values, as `train.py -m` does, and return the runs in that order.

        runs = hrope.train("model=rope,cope", "seed=0,1,2", "corpus=python_stdlib", "scale=laptop")

    Finished runs are skipped. An interrupt saves the others, and the same call continues them. If a job fails, the
    rest are still trained, and then a HropeError is raised. Training has processes of its own, which import your code:

    >>> hrope.train("encoding=__main__.MyBias")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    hrope.core.errors.HropeError: ... begin its cell with the line `%%writefile my_ideas.py`...
    """
    for override in overrides:
        if not isinstance(override, str):
            raise HropeError(f"Each setting is a string of its own, as in 'seed=0,1', but one is {override!r}.")
        if re.search(r"\b__main__\.|^encoding=(?!null$)\w+$", override):
            raise HropeError(
                f"{override} names no module, but a run must be able to import its code from a "
                "file. In a notebook, begin its cell with the line `%%writefile my_ideas.py`, put its imports into "
                "that cell too, and name it as in 'encoding=my_ideas.MyBias'."
            )
    if flags := parse_arguments(overrides).flags:
        raise HropeError(f"{flags[0]} is for the command train.py. hrope.train takes settings, such as 'seed=0,1'.")
    runs = []
    for folder in _train_in_child(overrides):
        run = load_run(Path(folder).resolve(), allow_code=True)
        run.release()  # a sweep's weights may not fit into memory together
        runs.append(run)
    return runs


def _train_in_child(overrides: Sequence[str]) -> list[str]:
    """Run the sweep in a new interpreter, show its output, and return the folder of each job.

    The caller may be a notebook, with threads, a GPU context and signal handlers of its own, so it must not be forked.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONIOENCODING": "utf-8"}
    environment.pop("FORCE_COLOR", None)  # Jupyter sets it, and bars would be drawn as if the pipe were a terminal
    program = "from hrope.cli.train import main_for_python; main_for_python()"
    with tempfile.TemporaryDirectory() as scratch:
        with subprocess.Popen(
            [sys.executable, "-uP", "-c", program, scratch, *overrides],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=environment,
            start_new_session=True,
        ) as child:
            try:
                _relay(child)
            except KeyboardInterrupt:
                child.terminate()  # its jobs save before they stop
                _relay(child)
                raise
            finally:
                child.terminate()  # after a second interrupt, this ends any job that hangs
        if child.returncode:
            errors = Path(scratch, ERRORS_FILE)
            cause = errors.read_text("utf-8").strip() if errors.exists() else ""
            raise HropeError(cause or f"Training ended with the code {child.returncode}. Its output above says why.")
        return json.loads(Path(scratch, FOLDERS_FILE).read_bytes())


def _relay(child: "subprocess.Popen[str]") -> None:
    """Print the child's output until the child has ended."""
    for line in child.stdout or ():
        print(line, end="", flush=True)
    child.wait()


def build(*overrides: str) -> "tuple[LanguageModel, CorpusDataModule]":
    """The LightningModule and LightningDataModule that `train.py` would train, for a Trainer of your own.

    `overrides` are those of `train.py`, such as "model=random_axial". The corpus is prepared now.
    One epoch holds all the `steps`, so `Trainer(max_epochs=1)` trains as the command does.

    >>> module, data = hrope.build("model=random_axial", "corpus=text", f"corpus.path={texts}", "scale=tiny")
    >>> module.plan.steps, len(data.train_dataloader())
    (20, 20)
    """
    from hrope.training.fit import build_parts
    from hrope.training.plan import plan_job

    typed = parse_arguments(overrides).overrides
    if idle := [key for key in map(key_of, typed) if key.partition(".")[0] in _TRAINER_KEYS]:
        log.warning("hrope.build makes no Trainer, so it has no use for %s.", ", ".join(idle))
    settings = train_settings(compose("train", typed, typed))
    return build_parts(plan_job(settings), settings.micro_batch_size or settings.batch_size, world_size=1)


def analyze(runs: Runs, analysis: Analyses = None, **settings: Any) -> pd.DataFrame:
    """The results table of `evaluate.py`, for one `Run` or several, or for the runs below some folders.

    `analysis` is a name, several, or a dict from names to their settings. By default it is "well", or "task" for
    runs on a task. Further keywords are those of `evaluate.py` (`split="validation"`) or of the chosen analyses
    (`min_pairs=500`). A `Run` stands for its folder, with the `checkpoint` and `allow_code` that it was opened with.

    >>> hrope.analyze(folder, "loss", max_documents=8)["quantity"].unique().tolist()
    ['loss', 'perplexity', 'bits_per_byte']
    """
    return _evaluate(runs, analysis, settings).table


def figures(runs: Runs, analysis: Analyses = None, **settings: Any) -> dict[str, Figure]:
    """The report's figures by name, for the same arguments as `analyze`.

    >>> hrope.figures(folder, "loss", max_documents=8)["training"].savefig("training.pdf")
    """
    drawn = sections(_evaluate(runs, analysis, settings))
    return {name: shown_in_notebooks(figure) for section in drawn for name, _, figure in section.figures}


def _evaluate(runs: Runs, analysis: Analyses, settings: dict[str, Any]) -> Results:
    if isinstance(analysis, Mapping):
        chosen = {name: dict(own) for name, own in analysis.items()}
    elif isinstance(analysis, str):
        chosen = {analysis: {}}
    else:
        chosen = {name: {} for name in (("well", "task") if analysis is None else analysis)}
    # A keyword goes to each chosen analysis that has such a setting, and otherwise to the evaluation.
    general = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    for name in chosen.keys() & NAMES:
        fields = analysis_class(name).model_fields
        for key, value in settings.items():
            if key in fields:
                chosen[name][key] = value
                general.pop(key, None)
            elif "well" in fields and key in analysis_class("well").model_fields:
                chosen[name].setdefault("well", {})[key] = value
                general.pop(key, None)
    parsed = parse_settings(EvaluateSettings, _with_runs(general, runs) | {"analysis": chosen})
    results = evaluate(parsed, choose_analyses(parsed.analysis), by_default=analysis is None)
    for warning in results.warnings:
        log.warning("%s", warning)
    return results


def _with_runs(settings: dict[str, Any], runs: Runs) -> dict[str, Any]:
    """Add the folders of `runs`. What `settings` leaves open is taken from the way in which each `Run` was opened."""
    if runs is None:
        return settings
    given = [runs] if isinstance(runs, str | Path | Run) else list(runs)
    if not given:
        raise HropeError("The list of runs is empty. Give a Run or a folder.")
    checkpoints = {run.checkpoint if isinstance(run, Run) else "last" for run in given}
    if not any(isinstance(run, Run) for run in given):
        checkpoints = {"auto"}
    if len(checkpoints) > 1 and "checkpoint" not in settings:
        raise HropeError(
            "These runs were opened at different checkpoints. Choose one for all, as in checkpoint='last'."
        )
    # Outside code is allowed for all of the runs or for none, so one that has not been trusted with it prevents that.
    with_code = [run for run in given if not isinstance(run, Run) or run.settings.model.plugins]
    is_allowed = bool(with_code) and all(isinstance(run, Run) and run.allow_code for run in with_code)
    folders = [str(run.folder if isinstance(run, Run) else run) for run in given]
    return {"checkpoint": checkpoints.pop(), "allow_code": is_allowed} | settings | {"runs": folders}
