# FORWARD
from hrope.cli.commands import evaluate as main  # noqa: F401
