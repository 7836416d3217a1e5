# FORWARD
from hrope.stats.corpora import left_out_errors as left_out_errors
from hrope.stats.corpora import rank_test as rank_test
