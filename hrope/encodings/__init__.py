"""Position encodings: the interface, the rotary blocks, and one encoding in each file."""

from hrope.encodings.alibi import Alibi
from hrope.encodings.auto_2d import Auto2d
from hrope.encodings.bipe import Bipe
from hrope.encodings.cope import Cope
from hrope.encodings.fire import Fire
from hrope.encodings.fox import Fox
from hrope.encodings.hope import Hope
from hrope.encodings.interface import Coords, Encoding, Shape
from hrope.encodings.learned import Learned
from hrope.encodings.nope import Nope
from hrope.encodings.p_rope import PRope
from hrope.encodings.path import Path
from hrope.encodings.pope import Pope
from hrope.encodings.rnope import Rnope
from hrope.encodings.rope import Rope
from hrope.encodings.rope_2d import Rope2d
from hrope.encodings.sinusoidal import Sinusoidal
from hrope.encodings.stick_breaking import StickBreaking
from hrope.encodings.t5 import T5

__all__ = [
    "T5",
    "Alibi",
    "Auto2d",
    "Bipe",
    "Coords",
    "Cope",
    "Encoding",
    "Fire",
    "Fox",
    "Hope",
    "Learned",
    "Nope",
    "PRope",
    "Path",
    "Pope",
    "Rnope",
    "Rope",
    "Rope2d",
    "Shape",
    "Sinusoidal",
    "StickBreaking",
]
