# FORWARD
from hrope.evaluation.analysis import Findings as Findings
