# FORWARD
from hrope.training.fit import build_parts as build_parts
