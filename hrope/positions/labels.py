# FORWARD
from hrope.config import BOUNDARY_RULES as BOUNDARY_RULES
from hrope.model.labels import Labeller as Labeller
from hrope.model.labels import LabelRequest as LabelRequest
from hrope.model.labels import with_sentence_rule as with_sentence_rule
