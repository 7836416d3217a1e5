# FORWARD
from hrope.model.graft import build_model as build_model
