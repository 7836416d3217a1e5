# FORWARD
from hrope.core.devices import sharing_cores as sharing_cores
