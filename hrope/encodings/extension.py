# FORWARD
from hrope.encodings.rotary import Scaling as Scaling
from hrope.encodings.rotary import extended as extended
