# FORWARD
from hrope.runs.listing import run_folders as run_folders
from hrope.runs.run import find_runs as find_runs
from hrope.runs.run import load_run as load_run
