"""hrope-evaluate, hrope-prepare, hrope-check and hrope-dashboard.

The slow imports stand inside the functions, so that --help stays quick.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hrope.cli.arguments import answer_help, command, key_of, parse_arguments, quoted
from hrope.cli.compose import answer_flags, compose, plain, train_settings
from hrope.core.errors import HropeError, log
from hrope.core.processes import within_deadline
from hrope.core.settings import parse_settings

if TYPE_CHECKING:
    from hrope.config import ModelSettings
    from hrope.encodings.build import Maker


def _read_settings(name: str, argv: list[str], why_no_sweep: str) -> dict[str, Any]:
    """conf/<name>.yaml under the overrides of the command line."""
    arguments = parse_arguments(argv)
    answer_flags(name, arguments)
    if arguments.multirun:
        raise HropeError(f"{why_no_sweep}; leave out -m.")
    return plain(compose(name, arguments.overrides, arguments.overrides))


@command
def evaluate(argv: list[str]) -> int:
    """Measure finished runs, and write the report."""
    data = _read_settings("evaluate", argv, "One evaluation covers all runs and analyses")

    from hrope.config import EvaluateSettings

    settings = parse_settings(EvaluateSettings, data)

    from hrope.analyses import choose_analyses
    from hrope.core.files import check_writable
    from hrope.evaluation import engine
    from hrope.evaluation.tables import wrapped
    from hrope.report.outputs import print_report, write_report

    out = Path(settings.out).expanduser()
    check_writable(out)
    by_default = "analysis" not in map(key_of, argv)
    results = engine.evaluate(settings, choose_analyses(settings.analysis), by_default)
    report = write_report(results, out)
    print_report(results)
    for warning in results.warnings:
        print(wrapped(f"Warning: {warning}"), file=sys.stderr)
    print(f"Report: {report.resolve()}")
    return 0


@command
def prepare(argv: list[str]) -> int:
    """Build a store, and show what it holds."""
    data = _read_settings("prepare", argv, "hrope-prepare takes one corpus at a time")

    from data_modules.build.cache import open_store
    from hrope.config import TrainSettings
    from hrope.report.corpus import describe_repeat_well, print_sample, print_summary, warnings_about_well

    dump = data.pop("dump")
    settings = parse_settings(TrainSettings, data)  # the scale also gives the window and the well's thresholds
    store = open_store(settings.corpus, settings.cache_dir, dump and Path(dump).expanduser())
    context = settings.model.context
    limits = settings.evaluation
    print_summary(store, context)
    print(describe_repeat_well(store, context, limits.max_documents), end="\n\n")
    print_sample(store)
    for warning in (*store.info.warnings, *warnings_about_well(store, context, limits.min_pairs, limits.max_windows)):
        log.warning("%s", warning)
    print(f"Store: {store.folder.resolve()}")
    if dump:
        print(f"Segments: {dump}")
    return 0


_CHECK_USAGE = """\
Audit a position encoding for leaks and other faults, and measure its cost. A fault gives the exit code 1.

  hrope-check my_ideas.ParagraphBias +model.encoding.buckets=16    a subclass of hrope.Encoding, with an argument
  hrope-check cope scale=laptop                                    a model, at another size than scale=paper

Any further settings are those of hrope-train."""


@command
def check(argv: list[str]) -> int:
    """Audit a position encoding."""
    answer_help(argv, _CHECK_USAGE)
    subject = argv[0] if argv else ""
    is_override = subject.startswith(("encoding=", "model="))
    if not subject or subject.startswith(("-", "+", "~")) or ("=" in subject and not is_override):
        raise HropeError(f"Name an encoding or a model first.\n\n{_CHECK_USAGE}")
    if subject.endswith(".py") or "/" in subject:
        raise HropeError(f"{subject} is a file. Name the class, such as my_ideas.MyBias for MyBias in my_ideas.py.")
    if not is_override:
        subject = f"encoding={quoted(subject)}" if "." in subject else f"model={subject}"
    arguments = parse_arguments([subject, *argv[1:]])
    if arguments.flags or arguments.multirun:
        raise HropeError("hrope-check audits one encoding, and takes only key=value settings. See --help.")
    config = compose("train", arguments.overrides, arguments.overrides)
    model = train_settings(config).model
    print(audit_of(model, model.encoding.target if model.encoding and config.encoding else model.name))
    return 0


def audit_of(model: "ModelSettings", name: str) -> str:
    """The report on a model's encoding. A fault raises an HropeError."""
    from hrope.audit import audit
    from hrope.encodings.build import shape_of

    return str(audit(imported(model, name), shape_of(model), name))


def imported(model: "ModelSettings", name: str) -> "Maker":
    """What makes a model's encoding. An error in the user's module is reported with its line."""
    from hrope.audit.passes import place
    from hrope.encodings.build import encoding_maker

    try:
        return encoding_maker(model)
    except (Exception, SystemExit) as error:  # whatever the user's module raises while it is imported
        cause = error.__cause__ or error
        if not place(cause):
            raise
        raise HropeError(f"Importing {name} raises {type(cause).__name__}{place(cause)}: {cause}") from None


@command
def dashboard(argv: list[str]) -> int:
    """Create a wandb workspace for the runs of a project."""
    parser = argparse.ArgumentParser("hrope-dashboard", description="Create a wandb workspace for hrope's runs.")
    parser.add_argument("entity", help="your wandb user or team")
    parser.add_argument("--project", default="hrope")
    parser.add_argument("--dry-run", action="store_true", help="build it and list its sections, without saving")
    arguments = parser.parse_args(argv)

    from hrope.report.dashboard import build_workspace, logged_keys
    from hrope.runs.tracking import logged_in

    if not find_spec("wandb_workspaces"):
        raise HropeError("The dashboard needs wandb-workspaces. Install hrope with its `dashboard` extra.")
    if not logged_in():
        raise HropeError("You are not logged in to wandb. Run `wandb login`, then this command again.")
    try:
        keys = within_deadline(lambda: logged_keys(arguments.entity, arguments.project), 120)
        workspace = build_workspace(arguments.entity, arguments.project, keys)
        for section in workspace.sections:
            print(f"{section.name}: {len(section.panels)} panel(s)")
        if not arguments.dry_run:
            print(f"Dashboard: {within_deadline(workspace.save, 60).url}")
    except Exception as error:  # wandb raises its own types and those of its HTTP client
        raise HropeError(
            f"The dashboard was not made ({error}). Check the entity, the project and your connection."
        ) from error
    return 0
