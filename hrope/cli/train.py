"""train.py and hrope-train."""

from dataclasses import replace
from typing import TYPE_CHECKING

from hrope.cli.arguments import Arguments, command, parse_arguments, task_scale, unescaped
from hrope.cli.compose import combinations, compose, inform, refuse_idle_settings, sweep_axes, train_settings
from hrope.core.errors import HropeError

if TYPE_CHECKING:
    from hrope.config import TrainSettings


@command
def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    return inform("train", arguments) if arguments.flags else train(arguments)[0]


def train(arguments: Arguments) -> "tuple[int, list[TrainSettings]]":
    """Train the jobs that `arguments` describe. Return the exit code, and the settings of each."""
    from hrope.cli.corpora import with_each_corpus  # here, so that --help stays quick
    from hrope.training.options import TrainerOptions
    from hrope.training.plan import with_task

    arguments = replace(arguments, overrides=list(with_each_corpus(arguments.overrides)))
    axes = sweep_axes(arguments.overrides)
    if not arguments.multirun and (lists := [key for key, values in axes.items() if len(values) > 1]):
        raise HropeError(f"{lists[0]} has several values. Add -m to train them all.")
    first = [values[0] for values in axes.values()]
    hydra_settings = (first_config := compose("train", first)).hydra
    if arguments.multirun:
        study = [f"{key}={value}" for key, value in (hydra_settings.sweeper.get("params") or {}).items()]
        arguments = replace(arguments, overrides=arguments.overrides + task_scale(study + arguments.overrides))
        axes = sweep_axes(study + arguments.overrides)

    # Every job's settings are checked before any job starts.
    jobs = []
    for overrides in combinations(axes):
        config = first_config if overrides == first else compose("train", overrides)
        refuse_idle_settings(arguments, config)
        settings = train_settings(config, overrides)
        TrainerOptions.of(settings).check_names()
        settings = with_task(settings)[0] if settings.task else settings
        for plugin in settings.outside_code:
            plugin.sources()  # read now, so that every job runs the same code
        varying = [o for o, values in zip(overrides, axes.values(), strict=True) if len(values) > 1]
        jobs.append((unescaped(" ".join(varying)) or settings.model.title, settings))

    from hrope.cli import sweep
    from hrope.launch import dry_run, processes

    if any(settings.dry_run for _, settings in jobs):
        code = dry_run.show(jobs)
    elif arguments.multirun:
        code = sweep.run(jobs, arguments.overrides, hydra_settings.launcher)
    else:
        code = processes.run_alone(jobs[0][1])
    return code, [settings for _, settings in jobs]
