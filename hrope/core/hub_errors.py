# FORWARD
from hrope.core.errors import explained as explained
from hrope.core.errors import patiently as patiently
