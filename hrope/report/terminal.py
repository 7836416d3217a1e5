# FORWARD
from hrope.evaluation.tables import Table
from hrope.evaluation.tables import wrapped as wrapped
from hrope.report.outputs import print_report as print_report

table_lines = Table.lines
