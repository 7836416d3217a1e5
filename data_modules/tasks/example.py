# FORWARD
from data_modules.tasks.examples import VOCAB_SIZE as VOCAB_SIZE
from data_modules.tasks.examples import as_arrays as as_arrays
