# FORWARD
from hrope.core.files import expand as expand
from hrope.core.files import find_files as find_files
from hrope.core.files import walk as walk
