"""Build the model that some settings describe."""

from collections.abc import Mapping

from hrope.config import ModelSettings
from hrope.model.decoder import Decoder
from hrope.model.graft import Graft
from hrope.model.transformer import Transformer


def build_model(settings: ModelSettings, vocab_size: int, auto_bases: Mapping[str, float], seed: int = 0) -> Decoder:
    return (Graft if settings.graft else Transformer)(settings, vocab_size, auto_bases, seed)
