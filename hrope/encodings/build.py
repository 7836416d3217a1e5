"""From a model's settings to its encoding, and from an encoding's declared axes back to the settings."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from hrope.config import AxisSettings, ModelSettings
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_seed
from hrope.encodings.alibi import Alibi
from hrope.encodings.axial import Axial
from hrope.encodings.interface import Encoding, Shape
from hrope.encodings.learned import Learned
from hrope.encodings.nope import Nope
from hrope.encodings.sinusoidal import Sinusoidal
from hrope.positions.labels import BOUNDARY_RULES

Maker = Callable[[Shape], Encoding]
_SCHEMES: dict[str, Maker] = {"learned": Learned, "sinusoidal": Sinusoidal, "alibi": Alibi, "none": Nope}


def shape_of(settings: ModelSettings, layer: int = 0) -> Shape:
    """The shape that a layer's encoding is given. A graft's encoding has only the channels that the graft adds."""
    return Shape(layer, settings.layers, settings.heads, settings.rotary_dim, settings.width, settings.context)


def encoding_maker(settings: ModelSettings, auto_bases: Mapping[str, float] | None = None) -> Maker:
    """Return what makes an instance of a model's encoding. This imports a user's code.

    Without `auto_bases`, an axis with `base=auto` gets the default base, which serves for counting and checking.
    """
    if settings.encoding is None:
        bases = defaultdict(lambda: 100.0) if auto_bases is None else auto_bases
        return _SCHEMES.get(settings.scheme) or partial(Axial, settings=settings, auto_bases=bases)
    make, name = settings.encoding.load(), settings.encoding.target
    if not (isinstance(make.func, type) and issubclass(make.func, Encoding)):
        raise HropeError(f"encoding={name} is no subclass of hrope.Encoding. See docs/encodings.md.")

    def checked(shape: Shape) -> Encoding:
        try:
            encoding: Encoding = make(shape)
        except Exception as error:  # whatever that code raises for arguments that it does not like
            raise HropeError(f"{name} rejects its settings ({type(error).__name__}: {error}).") from error
        if not hasattr(encoding, "shape"):
            raise HropeError(f"The __init__ of {name} must begin with super().__init__(shape).")
        return encoding

    return checked


def build_encodings(settings: ModelSettings, auto_bases: Mapping[str, float] | None, seed: int) -> list[Encoding]:
    """Make one instance for each layer, or a single one if it is shared. Each initialises itself, from the seed."""
    make, encodings = encoding_maker(settings, auto_bases), list[Encoding]()
    while len(encodings) < (1 if not encodings or encodings[0].shared else settings.layers):
        # The first seed has the name of `Learned`'s parameter, as the seed of each of the model's matrices has.
        name = f"positions.{len(encodings) or 'table'}"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights", name))
            encodings.append(make(shape_of(settings, len(encodings))))
    return encodings


def with_declared_axes(settings: ModelSettings) -> ModelSettings:
    """Record in `model.axes` which coordinates `model.encoding` reads, so that a run knows without its code.

    The token coordinate becomes the reading order. A control replaces the paragraph labels, or those of the
    encoding's first other axis if it reads no paragraphs.
    """
    if settings.encoding is None:
        return settings
    by_layer, name = [encoding.axes for encoding in build_encodings(settings, None, 0)], settings.encoding.name
    for own in by_layer:
        if not isinstance(own, tuple | list) or not all(isinstance(axis, str) for axis in own):
            raise HropeError(f'{name}.axes must be a tuple of names, such as ("token",), but is {own!r}.')
    declared = list(dict.fromkeys(axis for own in by_layer for axis in own))
    rules: dict[str, Any] = dict.fromkeys(declared, "real") | {axis: own.rule for axis, own in settings.axes.items()}
    structure = [axis for axis in declared if axis != "token"]
    if "paragraph" not in declared and structure:
        if rules[structure[0]] in ("real", "auto"):
            rules[structure[0]] = rules["paragraph"]
    elif not structure and rules["paragraph"] in tuple(BOUNDARY_RULES):
        raise HropeError(
            f"{name} reads no paragraphs or sentences, so model={settings.name} has no labels to replace. Train it "
            "with model=hierarchical, and model=rope without encoding= as its control."
        )
    if rules["token"] in ("real", "continued") and settings.indexing == "global":
        rules["token"] = "reading_order"
    axes = {
        axis: AxisSettings(share=axis in declared, rule=rule if axis in (*declared, "token") else "none")
        for axis, rule in rules.items()
    }
    return ModelSettings.model_validate(dict(settings) | {"axes": axes})
