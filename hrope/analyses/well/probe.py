# FORWARD
from hrope.analyses.well.fits import probe_well as probe_well
