# FORWARD
from hrope.model.transformer import Transformer as Decoder  # noqa: F401
