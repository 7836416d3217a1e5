"""hrope-check: audit a position encoding."""

from dataclasses import replace
from typing import TYPE_CHECKING

from hrope.cli.arguments import command, parse_arguments, quoted
from hrope.cli.compose import compose, refuse_idle_settings, train_settings
from hrope.core.errors import HropeError

if TYPE_CHECKING:
    from hrope.config import ModelSettings
    from hrope.encodings.build import Maker

USAGE = """Audit a position encoding for leaks and other faults, and measure its cost. A fault gives the exit code 1.

  hrope-check my_ideas.ParagraphBias +model.encoding.buckets=16    a subclass of hrope.Encoding, with an argument
  hrope-check cope scale=laptop                                    a model, at another size than scale=paper

Any further settings are those of hrope-train."""


@command
def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return 0
    if not argv or argv[0].startswith(("-", "+", "~")) or ("=" in argv[0] and not _names_one(argv[0])):
        raise HropeError(f"Name an encoding or a model first.\n\n{USAGE}")
    subject = argv[0]
    if subject.endswith(".py") or "/" in subject:
        raise HropeError(f"{subject} is a file. Name the class, such as my_ideas.MyBias for MyBias in my_ideas.py.")
    if not _names_one(subject):
        subject = f"encoding={quoted(subject)}" if "." in subject else f"model={subject}"
    arguments = parse_arguments(argv[1:])
    if arguments.flags or arguments.multirun:
        raise HropeError("hrope-check audits one encoding, and takes only key=value settings. See --help.")
    arguments = replace(arguments, overrides=[subject, *arguments.overrides])
    config = compose("train", arguments.overrides)
    refuse_idle_settings(arguments, config)
    model = train_settings(config, arguments.overrides).model

    print(audit_of(model, model.encoding.target if model.encoding and config.encoding else model.name))
    return 0


def audit_of(model: "ModelSettings", name: str) -> str:
    """The report on a model's encoding. A fault raises an HropeError."""
    from hrope.encodings.audit import audit  # here, so that --help stays quick
    from hrope.encodings.build import shape_of

    return str(audit(imported(model, name), shape_of(model), name))


def imported(model: "ModelSettings", name: str) -> "Maker":
    """What makes a model's encoding. An error in the user's module is reported with its line."""
    from hrope.encodings.audit.calls import place
    from hrope.encodings.build import encoding_maker

    try:
        return encoding_maker(model)
    except (Exception, SystemExit) as error:  # whatever the user's module raises while it is imported
        cause = error.__cause__ or error
        if not place(cause):
            raise
        raise HropeError(f"Importing {name} raises {type(cause).__name__}{place(cause)}: {cause}") from None


def _names_one(setting: str) -> bool:
    return setting.startswith(("encoding=", "model="))
