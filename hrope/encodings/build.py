"""Build a model's encodings from its settings, and find out which coordinates they read and accept."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from data_modules.settings import DOCUMENT
from hrope.config import BOUNDARY_RULES, AxisSettings, ModelSettings
from hrope.core.errors import HropeError, built_from_settings
from hrope.core.seeds import derive_seed
from hrope.encodings import Alibi, Coords, Encoding, Learned, Nope, Shape, Sinusoidal
from hrope.encodings.axial import Axial
from hrope.encodings.rotary import extend, scalable_blocks

Maker = Callable[[Shape], Encoding]
_SCHEMES: dict[str, Maker] = {"learned": Learned, "sinusoidal": Sinusoidal, "alibi": Alibi, "none": Nope}
_SAMPLE_LENGTH = 16  # the tokens on which `find_traits` runs an encoding


def shape_of(settings: ModelSettings, layer: int = 0) -> Shape:
    """Return the shape of a layer's encoding. A graft's encoding has only the channels that the graft adds.

    Under `model.extension` the encoding stays that of the shorter context, whose positions are then scaled.
    """
    context = settings.extended_from.context if settings.extended_from else settings.context
    return Shape(layer, settings.layers, settings.heads, settings.rotary_dim, settings.width, context)


def encoding_maker(settings: ModelSettings, auto_bases: Mapping[str, float] | None = None) -> Maker:
    """Return the function that makes an instance of a model's encoding. This imports a user's code.

    Without `auto_bases`, an axis with `base=auto` gets the default base, which serves for counting and checking.
    """
    if settings.encoding is None:
        bases = defaultdict(lambda: 100.0) if auto_bases is None else auto_bases
        return _SCHEMES.get(settings.scheme) or partial(Axial, settings=settings, auto_bases=bases)
    make = settings.encoding.load()
    name = settings.encoding.target
    if not (isinstance(make.func, type) and issubclass(make.func, Encoding)):
        raise HropeError(f"encoding={name} is no subclass of hrope.Encoding. See docs/encodings.md.")

    def checked(shape: Shape) -> Encoding:
        with built_from_settings(name):
            encoding = make(shape)
        check_instance(encoding)
        return encoding

    return checked


def check_class(cls: object, taker: str) -> None:
    """Refuse what a user has passed to the function `taker` in place of an encoding's class."""
    if not (isinstance(cls, type) and issubclass(cls, Encoding)):
        given = cls.__name__ if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise HropeError(f"{taker} takes a subclass of hrope.Encoding, the class itself, but got {given}.")


def check_instance(encoding: Encoding) -> None:
    """Refuse an encoding whose constructor has left it unusable."""
    name = type(encoding).__name__
    if not hasattr(encoding, "shape") or not hasattr(encoding, "training"):
        raise HropeError(f"The __init__ of {name} must begin with super().__init__(shape).")
    axes = encoding.axes
    are_names = isinstance(axes, tuple | list) and all(isinstance(axis, str) and axis for axis in axes)
    if not are_names or len(set(axes)) < len(axes):
        raise HropeError(
            f"In {name}, `axes` is {axes!r}, which is not a tuple of different names. "
            'Write for example `axes = ("paragraph", "token")`, or `axes = ("token",)` with the comma.'
        )


def build_encodings(settings: ModelSettings, auto_bases: Mapping[str, float] | None, seed: int) -> list[Encoding]:
    """Return an encoding for each layer, or a single shared one. Each initialises itself, from a seed of its own."""
    make = encoding_maker(settings, auto_bases)
    encodings = []
    for layer in range(settings.layers):
        # The first seed has the name of `Learned`'s parameter, as the seed of each of the model's matrices has.
        name = f"positions.{layer or 'table'}"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights", name))
            encodings.append(make(shape_of(settings, layer)))
        if encodings[0].shared:
            break
    if (before := settings.extended_from) and settings.extension in ("ntk", "yarn"):
        extend(encodings, settings.extension, settings.context / before.context, before.spans)
    return encodings


def with_declared_axes(settings: ModelSettings) -> ModelSettings:
    """Record in `model.axes` which coordinates `model.encoding` reads, so that a run knows without its code.

    The token coordinate becomes the reading order. A control replaces the paragraph labels, or those of the
    encoding's first other axis if it reads no paragraphs. No control replaces the documents.
    """
    if settings.encoding is None:
        return settings
    declared = [axis for encoding in build_encodings(settings, None, 0) for axis in encoding.axes]
    rules: dict[str, Any] = dict.fromkeys(declared, "real") | {axis: own.rule for axis, own in settings.axes.items()}
    structure = [axis for axis in declared if axis not in ("token", DOCUMENT)]
    if "paragraph" not in declared and structure:
        if rules[structure[0]] in ("real", "auto"):
            rules[structure[0]] = rules["paragraph"]
    elif not structure and rules["paragraph"] in BOUNDARY_RULES:
        raise HropeError(
            f"{settings.encoding.name} reads no paragraphs or sentences, so model={settings.name} has no labels to "
            "replace. Train it with model=hierarchical, and model=rope without encoding= as its control."
        )
    if rules["token"] in ("real", "continued") and settings.indexing == "global":
        rules["token"] = "reading_order"
    axes = {
        axis: AxisSettings(share=axis in declared, rule=rule if axis in (*declared, "token") else "none")
        for axis, rule in rules.items()
    }
    return ModelSettings.model_validate(dict(settings) | {"axes": axes})


@dataclass(frozen=True)
class Traits:
    """What the analyses need to know of a model's position encoding."""

    rotary_axes: tuple[str, ...] = ()  # the axes that have rotary frequencies
    continuous_axes: tuple[str, ...] = ()  # the axes whose coordinates may be fractions, and are not rounded
    is_additive: bool = False  # whether the encoding adds a vector for each token position to the embeddings
    position_limit: int | None = None  # how many positions a pretrained model has
    indexes_a_table: bool = False  # whether a long text may make the encoding index out of bounds
    interpolates: bool = True  # whether a longer text can be made to fit by shrinking the continuous axes
    is_scalable: bool = False  # whether NTK-aware scaling and YaRN can change the frequencies


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def find_traits(settings: ModelSettings, auto_bases: Mapping[str, float] | None) -> Traits:
    """Run an encoding on inputs beyond those of training, so that it need not declare which of them it accepts.

    A trait of any layer is a trait of the model.
    """
    torch.default_generator.manual_seed(0)
    encodings = build_encodings(settings, auto_bases, 0)
    for encoding in encodings:
        for weight in encoding.eval().parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)  # a weight that starts at zero would hide a coordinate
    axes = dict.fromkeys(axis for encoding in encodings for axis in encoding.axes)
    length = min(_SAMPLE_LENGTH, settings.context - 1)
    steps = torch.arange(length)[None]
    coords = {axis: steps if axis == "token" else steps // 3 for axis in axes}

    def is_continuous(axis: str) -> bool:
        stretched = coords | {axis: 1.01 * coords[axis]}
        try:
            return not _outputs(encodings, coords, length).equal(_outputs(encodings, stretched, length))
        except Exception:  # a user's code may fail in any way
            return False

    indexes_a_table = False
    try:
        _outputs(encodings, {axis: values * 100 * settings.context for axis, values in coords.items()}, length)
        # A window of twice the context. A short context keeps that cheap.
        longer = dict.fromkeys(axes, torch.arange(2 * _SAMPLE_LENGTH)[None])
        make = encoding_maker(settings, auto_bases)
        _outputs([make(replace(shape_of(settings), context=_SAMPLE_LENGTH)).eval()], longer, 2 * _SAMPLE_LENGTH)
    except Exception as error:
        indexes_a_table = not isinstance(error, HropeError)  # an HropeError comes from a check before the lookup

    continuous_axes = tuple(filter(is_continuous, axes))
    return Traits(
        rotary_axes=tuple(dict.fromkeys(axis for encoding in encodings for axis in encoding.frequencies())),
        continuous_axes=continuous_axes,
        is_additive=tuple(encodings[0].axes) == ("token",) and encodings[0].embed(coords) is not None,
        indexes_a_table=indexes_a_table,
        interpolates=bool(continuous_axes or not axes),
        is_scalable=any(map(scalable_blocks, encodings)),
    )


def _outputs(encodings: list[Encoding], coords: Coords, length: int) -> Tensor:
    """Return the causal logits and any embeddings of all the encodings as one vector, for fixed queries and keys."""
    shape = encodings[0].shape
    torch.default_generator.manual_seed(0)
    outputs = []
    for encoding in encodings:
        q, k = torch.randn(2, 1, shape.heads, length, shape.head_dim)
        x = torch.randn(1, length, shape.width)
        declared = {axis: coords[axis] for axis in encoding.axes}
        outputs.append(encoding.embed(declared))
        q, k = encoding.rotate(q, k, x, declared)
        outputs.append(encoding.logits(q, k, x, declared).tril())
    return torch.cat([output.flatten() for output in outputs if output is not None])
