# FORWARD
from hrope.model.pretrained import Pretrained as Pretrained
from hrope.model.pretrained import load_pretrained as load_pretrained
