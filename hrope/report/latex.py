# FORWARD
from hrope.evaluation.tables import Table

latex = Table.latex
