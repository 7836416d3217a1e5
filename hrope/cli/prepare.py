# FORWARD
from hrope.cli.commands import prepare as main  # noqa: F401
