# FORWARD
from hrope.evaluation.analysis import UserAnalysis as UserAnalysis
