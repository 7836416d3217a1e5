# FORWARD
from hrope.cli.folders import export as main  # noqa: F401
