# FORWARD
from hrope.analyses.geometry import Displacements as Displacements
