# FORWARD
from hrope.analyses.corpus_stats import scatter as scatter
