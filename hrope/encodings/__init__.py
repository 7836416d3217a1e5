"""Position encodings: the interface, one encoding in each file, and the audit."""

from hrope.encodings.alibi import Alibi
from hrope.encodings.interface import Coords, Encoding, Shape
from hrope.encodings.learned import Learned
from hrope.encodings.nope import Nope
from hrope.encodings.rope import Rope
from hrope.encodings.sinusoidal import Sinusoidal

__all__ = ["Alibi", "Coords", "Encoding", "Learned", "Nope", "Rope", "Shape", "Sinusoidal"]
