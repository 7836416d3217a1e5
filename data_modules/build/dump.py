# FORWARD
from data_modules.build.builder import dump_line as dump_line
