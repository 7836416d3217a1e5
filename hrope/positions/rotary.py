# FORWARD
from hrope.encodings.interface import Rotation as Rotation
from hrope.encodings.rotary import HierarchicalRotary as HierarchicalRotary
