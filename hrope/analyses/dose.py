# FORWARD
from hrope.analyses.interventions import Dose as Dose
