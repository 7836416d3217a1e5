# FORWARD
from hrope.evaluation.attention import Editor as Editor
from hrope.evaluation.attention import choose_sites as choose_sites
