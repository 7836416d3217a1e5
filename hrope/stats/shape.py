# FORWARD
from hrope.stats.well import find_dip as find_dip
