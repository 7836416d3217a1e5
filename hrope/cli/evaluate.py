"""evaluate.py and hrope-evaluate."""

import sys
from pathlib import Path

from hrope.cli.arguments import command, parse_arguments
from hrope.cli.compose import compose, inform, plain, refuse_idle_settings
from hrope.core.errors import HropeError


@command
def main(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.flags:
        return inform("evaluate", arguments)
    if arguments.multirun:
        raise HropeError("One evaluation covers all runs and analyses; leave out -m.")

    from hrope.config import EvaluateSettings
    from hrope.core.settings import parse_settings

    data = plain(compose("evaluate", arguments.overrides))
    refuse_idle_settings(arguments, data)
    settings = parse_settings(EvaluateSettings, data)

    from hrope.analyses import choose_analyses
    from hrope.evaluation.engine import evaluate
    from hrope.report.folder import check_writable
    from hrope.report.outputs import write_report
    from hrope.report.terminal import print_report, wrapped

    out = Path(settings.out).expanduser()
    check_writable(out)
    results = evaluate(settings, choose_analyses(settings.analysis), by_default="analysis" not in arguments.keys())  # noqa: SIM118
    report = write_report(results, out)
    print_report(results)
    for warning in results.warnings:
        print(wrapped(f"Warning: {warning}"), file=sys.stderr)
    print(f"Report: {report.resolve()}")
    return 0
