"""hrope-export: write a run as a folder that transformers loads."""

from importlib.util import find_spec
from pathlib import Path

from hrope.cli.arguments import command
from hrope.config import Checkpoint
from hrope.core.console import printable, show_messages
from hrope.core.errors import HropeError
from hrope.core.settings import Settings, parse_settings

_HELP = """Write a run as a folder that transformers and lm-evaluation-harness load with trust_remote_code=True.

  hrope-export runs/<run> exported/ [checkpoint=last] [allow_code=false]

checkpoint is last, best or a step. A run with your own encoding or label rule needs allow_code=true, and the file
that holds that code is copied into the folder."""


class ExportSettings(Settings):
    checkpoint: Checkpoint = "last"
    allow_code: bool = False  # may the run import the outside encoding or label rule that it names?


@command
def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    options = [word for word in argv if "=" in word and word.partition("=")[0].isidentifier()]
    settings = parse_settings(ExportSettings, dict(word.split("=", 1) for word in options))
    places = [word for word in argv if word not in options]
    if len(places) != 2 or any(not place or place.startswith("-") for place in places):
        raise HropeError(f"Name one run's folder and then the folder to write. Settings are key=value.\n\n{_HELP}")
    if not find_spec("transformers"):
        raise HropeError("Exporting needs transformers. Install hrope with its `pretrained` extra.")

    from hrope.export.card import limits  # here, so that --help stays quick
    from hrope.export.folder import export
    from hrope.runs.discovery import load_run

    run = load_run(places[0], **settings.model_dump())
    needs, log = export(run, Path(places[1])), show_messages()
    if run.manifest.status != "finished":
        log.warning("This run is unfinished: %s at step %d.", run.manifest.status, run.manifest.step)
    if needs:
        log.warning("A machine that loads it also needs these Python modules: %s.", ", ".join(needs))
    print(printable(" ".join([f"Exported {run.name} at step {run.step} to {places[1]}.", *limits(run)])))
    return 0
