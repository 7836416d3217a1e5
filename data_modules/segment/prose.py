# FORWARD
from data_modules.segment.paragraphs import SEPARATOR as SEPARATOR
from data_modules.segment.paragraphs import is_finished as is_finished
