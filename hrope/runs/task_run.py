# FORWARD
from hrope.runs.run import TaskRun as TaskRun
