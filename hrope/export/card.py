# FORWARD
from hrope.export.folder import limits as limits
