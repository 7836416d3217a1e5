"""hrope-prepare: build a store, and show what it holds."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from data_modules.base import HropeError
from hrope.cli.arguments import parse_arguments
from hrope.cli.compose import check_store_alone, compose, inform, plain
from hrope.cli.console import command, print_table, printable

if TYPE_CHECKING:
    from data_modules.store import Store

log = logging.getLogger("hrope")

_SAMPLE_COLOURS = ("cyan", "yellow")
_SAMPLE_TOKENS = 400


@command
def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.flags:
        return inform("prepare", arguments)

    from data_modules.cache import open_store
    from hrope.config import TrainSettings
    from hrope.validation import parse_settings

    if arguments.multirun:
        raise HropeError("hrope-prepare takes one corpus at a time; leave out -m.")
    data = plain(compose("prepare", arguments.overrides))
    check_store_alone(arguments, data)
    dump = data.pop("dump")
    settings = parse_settings(TrainSettings, data)  # the scale also gives the window and the well's thresholds
    store = open_store(settings.corpus, settings.cache_dir, dump and Path(dump).expanduser())
    _print_summary(store, settings.model.context)
    _print_sample(store)

    from data_modules.summary import well_obstacles

    defaults = settings.evaluation
    for warning in (
        *store.info.warnings,
        *well_obstacles(store, settings.model.context, defaults.min_pairs, defaults.max_windows),
    ):
        log.warning("%s", warning)
    print(f"Store: {store.folder.resolve()}" + (f"\nSegments: {dump}" if dump else ""))
    return 0


def _print_summary(store: "Store", context: int) -> None:
    from data_modules.summary import QUANTILES, length_quantiles

    columns = ("documents", "paragraphs", "sentences", "tokens", "bytes")
    counts = store.info.splits.items()
    print_table(
        "Counts",
        ["split", *columns],
        ((name, *(f"{getattr(c, key):,}" for key in columns)) for name, c in counts),
    )
    print_table(
        "Lengths",
        ["", *(f"{q:.0%}" for q in QUANTILES)],
        ((name, *(f"{value:,.0f}" for value in values)) for name, values in length_quantiles(store, context).items()),
    )
    print_table("What was done", ["", "count"], ((what, f"{count:,}") for what, count in store.info.notes.items()))


def _print_sample(store: "Store") -> None:
    from rich.console import Console
    from rich.text import Text

    from data_modules.summary import sample_segments

    origin, paragraphs = sample_segments(store, _SAMPLE_TOKENS)
    text = Text(f"Sample from {printable(origin)} (¶ opens a paragraph, | ends a sentence)\n", "bold")
    sample = Text()
    for paragraph in paragraphs:
        sample.append("¶ ", "bold red")
        for index, sentence in enumerate(paragraph):
            sample.append(printable(sentence.rstrip()), _SAMPLE_COLOURS[index % 2])
            sample.append("|" + (sentence[len(sentence.rstrip()) :] if index < len(paragraph) - 1 else "\n"), "dim")
    Console().print(text, sample, sep="")
