# FORWARD
from hrope.stats.corpora import excess as excess
from hrope.stats.corpora import half_lag as half_lag
from hrope.stats.corpora import histogram_median as histogram_median
from hrope.stats.corpora import lag_sums as lag_sums
from hrope.stats.corpora import similarity as similarity
