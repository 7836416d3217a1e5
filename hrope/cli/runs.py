# FORWARD
from hrope.cli.folders import runs as main  # noqa: F401
