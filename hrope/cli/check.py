# FORWARD
from hrope.cli.commands import check as main  # noqa: F401
