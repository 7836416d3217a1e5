"""hrope-prepare: build a store, and show what it holds."""

from pathlib import Path

from hrope.cli.arguments import command, parse_arguments
from hrope.cli.compose import compose, inform, plain, refuse_idle_settings
from hrope.core.console import show_messages
from hrope.core.errors import HropeError


@command
def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.flags:
        return inform("prepare", arguments)
    if arguments.multirun:
        raise HropeError("hrope-prepare takes one corpus at a time; leave out -m.")

    from data_modules.build.cache import open_store  # here, so that --help stays quick
    from hrope.config import TrainSettings
    from hrope.core.settings import parse_settings
    from hrope.report.corpus import describe_repeat_well, print_sample, print_summary, warnings_about_well

    data = plain(compose("prepare", arguments.overrides))
    refuse_idle_settings(arguments, data)
    dump = data.pop("dump")
    settings = parse_settings(TrainSettings, data)  # the scale also gives the window and the well's thresholds
    store = open_store(settings.corpus, settings.cache_dir, dump and Path(dump).expanduser())
    context, defaults = settings.model.context, settings.evaluation
    print_summary(store, context)
    print(describe_repeat_well(store, context, defaults.max_documents), end="\n\n")
    print_sample(store)
    for warning in (
        *store.info.warnings,
        *warnings_about_well(store, context, defaults.min_pairs, defaults.max_windows),
    ):
        show_messages().warning("%s", warning)
    print(f"Store: {store.folder.resolve()}" + (f"\nSegments: {dump}" if dump else ""))
    return 0
