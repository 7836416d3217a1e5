# FORWARD
from hrope.analyses.well.fits import WellCells as WellCells
from hrope.analyses.well.fits import within_products as within_products
