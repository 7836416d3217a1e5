"""train.py and hrope-train. The slow imports stand inside the functions, so that --help stays quick."""

import json
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.override_parser.overrides_parser import OverridesParser

from hrope.cli.arguments import Arguments, command, parse_arguments, quoted, task_scale, unescaped
from hrope.cli.compose import answer_flags, combinations, compose, plain, sweep_axes, train_settings
from hrope.core.errors import HropeError, log
from hrope.core.processes import end_with

if TYPE_CHECKING:
    from hrope.training.plan import Outcome


ERRORS_FILE = "errors.txt"
FOLDERS_FILE = "folders.json"


@command
def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    answer_flags("train", arguments)
    return train(arguments)[0]


@command
def main_for_python(argv: list[str]) -> int:
    """The child of `hrope.train`. It leaves its errors and the runs' folders in the folder that `argv` begins with."""
    scratch, *overrides = argv
    end_with(os.getppid())
    os.environ["HROPE_COMMAND"] = shlex.join(["hrope-train", "-m", *overrides])
    errors = logging.FileHandler(Path(scratch, ERRORS_FILE), encoding="utf-8")
    errors.setLevel(logging.ERROR)
    log.addHandler(errors)
    code, outcomes = train(parse_arguments(["-m", *overrides]))
    if not code:
        folders = [outcome.detail for outcome in outcomes if Path(outcome.detail).is_dir()]
        Path(scratch, FOLDERS_FILE).write_text(json.dumps(folders))
    return code


def train(arguments: Arguments) -> "tuple[int, list[Outcome]]":
    """Train the jobs that `arguments` describe. Return the exit code, and the outcome of each job."""
    from hrope.training.options import TrainerOptions
    from hrope.training.plan import with_task

    # Expand the command line, and any study that +sweep= names, into the overrides of each job.
    typed = list(with_each_corpus(arguments.overrides))
    axes = sweep_axes(typed)
    swept = [key for key, values in axes.items() if len(values) > 1]
    if arguments.multirun:
        params = compose("train", combinations(axes)[0]).hydra.sweeper.get("params") or {}
        overrides = [f"{key}={value}" for key, value in params.items()] + typed
        axes = sweep_axes(overrides + task_scale(overrides))
    elif swept:
        raise HropeError(f"{swept[0]} has several values. Add -m to train them all.")

    # Check the settings of every job before any job starts.
    jobs = []
    for overrides in combinations(axes):
        config = compose("train", overrides, typed)
        if config.repeat:
            from hrope.cli.repeat import repeated_jobs

            jobs += list(repeated_jobs(plain(config), overrides))
            continue
        settings = train_settings(config, overrides)
        TrainerOptions.of(settings)  # refuses a mistake under trainer
        if settings.task:
            settings = with_task(settings)[0]
        for plugin in settings.outside_code:
            plugin.sources()  # read now, so that every job runs the same code
        varying = [override for override, values in zip(overrides, axes.values(), strict=True) if len(values) > 1]
        jobs.append((unescaped(" ".join(varying)) or settings.model.title, settings))

    if any(settings.dry_run for _, settings in jobs):
        from hrope.training.sweep import print_costs

        print_costs(jobs)
        return 0, []

    if arguments.multirun or config.repeat:
        from hrope.cli.launchers import Launcher
        from hrope.training.sweep import Sweep

        sweep = Sweep(jobs)
        Launcher(combinations(axes)[0]).run(sweep)
        return sweep.summarise(), sweep.outcomes

    from hrope.training.processes import train_alone

    outcome = train_alone(jobs[0][1])
    if outcome.status == "failed":
        raise HropeError(outcome.detail)
    if outcome.status != "skipped":
        log.info("%s: %s", outcome.status.capitalize(), outcome.detail)
    return outcome.exit_code, [outcome]


def with_each_corpus(overrides: list[str]) -> Iterator[str]:
    """The overrides, with `corpora=` as a list of paths to sweep over."""
    for text in overrides:
        if not text.startswith("corpora=") or text == "corpora=null":
            yield text
            continue
        if not any(other.startswith("corpus=") for other in overrides):
            yield "corpus=text"
        entries = OverridesParser.create().parse_overrides(sweep_axes([text])["corpora"])
        paths = _corpora([Path(str(entry.value())).expanduser() for entry in entries])
        yield "corpora=" + ",".join(quoted(str(path)) for path in paths)


def _corpora(paths: list[Path]) -> list[Path]:
    """A folder that is named alone holds the corpora, unless it is a prepared store or a saved data set."""
    from data_modules.sources.local import CARD, SAVED_STATE
    from data_modules.store import INFO_FILE

    for path in paths:
        if not path.exists():
            raise HropeError(f"corpora= takes files and folders, and there is no {path}. For ours, use corpus=a,b.")
    folder = paths[0]
    is_one_corpus = any((folder / name).exists() for name in (INFO_FILE, SAVED_STATE, "dataset_dict.json"))
    if len(paths) > 1 or not folder.is_dir() or is_one_corpus:
        return paths
    inside = [entry for entry in sorted(folder.glob("[!.]*")) if not CARD.fullmatch(entry.name.lower())]
    if not inside:
        raise HropeError(f"corpora={folder} is empty. It needs a file or a folder for each corpus.")
    return inside
