# FORWARD
from hrope.cli.commands import dashboard as main  # noqa: F401
