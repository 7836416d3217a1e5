# FORWARD
from data_modules.sources.detect import is_code as is_code
