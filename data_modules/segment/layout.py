# FORWARD
from data_modules.sources.detect import detect_layout as detect_layout
