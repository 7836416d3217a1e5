# FORWARD
from hrope.cli.folders import explore as main  # noqa: F401
