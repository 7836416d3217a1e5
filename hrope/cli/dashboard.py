"""hrope-dashboard: create a wandb workspace for the runs of a project."""

import argparse

from hrope.cli.arguments import command
from hrope.core.errors import HropeError


@command
def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("hrope-dashboard", description="Create a wandb workspace for hrope's runs.")
    parser.add_argument("entity", help="your wandb user or team")
    parser.add_argument("--project", default="hrope")
    parser.add_argument("--dry-run", action="store_true", help="build it and list its panels, without saving")
    arguments = parser.parse_args(argv)

    from hrope.core.processes import within_deadline
    from hrope.report.dashboard import build_workspace
    from hrope.runs.tracking import logged_in

    try:
        workspace = build_workspace(arguments.entity, arguments.project)
    except ImportError:
        raise HropeError("The dashboard needs wandb-workspaces. Install hrope with its `dashboard` extra.") from None
    if arguments.dry_run:
        for section in workspace.sections:
            print(f"{section.name}: {', '.join(getattr(p, 'title', None) or type(p).__name__ for p in section.panels)}")
        return 0
    if not logged_in():
        raise HropeError("You are not logged in to wandb. Run `wandb login`, then this command again.")
    try:
        print(f"Dashboard: {within_deadline(workspace.save, 60).url}")
    except Exception as error:  # wandb raises its own types and those of its HTTP client
        raise HropeError(
            f"wandb did not save the dashboard ({error}). Check the entity, the project and your connection."
        ) from error
    return 0
