# FORWARD
from hrope.stats.corpora import repeat_sums as repeat_sums
from hrope.stats.corpora import repeat_well as repeat_well
