"""evaluate.py and hrope-evaluate."""

from pathlib import Path

from hrope.cli.arguments import command, parse_arguments
from hrope.cli.compose import check_store_alone, compose, inform, plain
from hrope.core.console import print_table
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
    check_store_alone(arguments, data)
    settings = parse_settings(EvaluateSettings, data)

    from hrope.analyses import choose_analyses
    from hrope.evaluation.engine import evaluate
    from hrope.report.outputs import check_writable, write_report
    from hrope.report.tables import main_tables

    out = Path(settings.out).expanduser()
    check_writable(out)
    results = evaluate(settings, choose_analyses(settings.analysis))
    report = write_report(results, out)
    for table in main_tables(results):
        print_table(table.title, table.header, table.rows)
    results.warn()
    print(f"Report: {report.resolve()}")
    return 0
