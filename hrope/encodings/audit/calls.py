# FORWARD
from hrope.audit.passes import place as place
