"""What any other part may need: errors, seeds, files, plug-ins and the like. It imports nothing else of ours."""

import time

IMPORTED_AT = time.time()  # a source file that is newer may differ from the module that Python has loaded
