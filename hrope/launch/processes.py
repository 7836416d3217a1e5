# FORWARD
from hrope.cli.train import probe as probe
from hrope.training.processes import free_port as free_port
