# FORWARD
from hrope.runs.listing import clean as clean
from hrope.runs.listing import files_below as files_below
from hrope.runs.listing import peers_by_run as peers_by_run
