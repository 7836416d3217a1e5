# FORWARD
from hrope.model.edits import DISPLACEMENT_AFTER as DISPLACEMENT_AFTER
from hrope.model.edits import Site as Site
from hrope.model.edits import edit_boundary as edit_boundary
from hrope.model.edits import find_restarts as find_restarts
from hrope.model.edits import find_sites as find_sites
from hrope.model.edits import set_displacement as set_displacement
