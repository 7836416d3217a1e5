# FORWARD
from hrope.model.capture import ScoreFactors as ScoreFactors
