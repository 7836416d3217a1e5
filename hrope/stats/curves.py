# FORWARD
from hrope.stats.well import Cells as Cells
from hrope.stats.well import supported_cells as supported_cells
