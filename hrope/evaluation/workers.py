# FORWARD
from hrope.evaluation.measurement import choose_devices as choose_devices
