# FORWARD
from hrope.report.sections import draw as draw
