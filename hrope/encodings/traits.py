# FORWARD
from hrope.encodings.build import Traits as Traits
from hrope.encodings.build import find_traits as find_traits
