"""A run's identity, and the names and the description that set it apart from other runs.

All of these follow from the settings that affect the run's result, and from nothing else.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from data_modules.settings import DOCUMENT, OPERATIONAL
from hrope.config import AxisSettings, Description, TrainSettings
from hrope.core.files import safe_name
from hrope.core.plugins import plugins_in
from hrope.core.seeds import digest
from hrope.runs.differences import flatten, in_short
from hrope.runs.folder import Inputs, Manifest

RESULT_SETTINGS = {"model", "optim", "seed", "steps", "batch_size", "validate_every", "validation_windows", "tag"}
_OBVIOUS_PREFIX = r"^(model\.axes|model|trainer)\."


def identity(settings: TrainSettings, inputs: Inputs, without: Iterable[str] = ()) -> str:
    """Hash all that affects a run's result, except the settings named in `without`.

    Defaults are left out, so that a setting which is added later changes no identity.
    """
    chosen = settings.model_dump(
        mode="json",
        include=RESULT_SETTINGS.difference(without),
        exclude={"model": {"controls": True, "graft": {"source", "shape"}}},  # a graft's revision stands for both
        exclude_defaults=True,
    )
    precision = settings.trainer.get("precision", "auto")
    if precision != "auto":
        chosen["precision"] = precision
    if settings.active_callbacks:
        chosen["callbacks"] = settings.active_callbacks
    chosen |= inputs.model_dump(include=set(Inputs.model_fields), exclude_defaults=True)
    return digest({key: value for key, value in chosen.items() if value != {}})[:10]


def name_parts(settings: TrainSettings) -> list[str]:
    """Return the model, corpus and scale, then any base model, encoding, other block or recipe, and tag."""
    model = settings.model
    parts = [model.title, settings.corpus.name, settings.scale_name]
    if model.graft:
        parts.append(model.graft.name)
    if model.encoding and model.encoding.name.replace("_", "").lower() not in model.title.replace("_", "").lower():
        parts.append(model.encoding.name)
    if model.block != "gpt":
        parts.append(model.block)
    if settings.recipe_name != "standard":
        parts.append(settings.recipe_name)
    return [part for part in (*parts, settings.tag) if part]


def readable_name(settings: TrainSettings, *more: str) -> str:
    """Join the `name_parts` and any `more` into the name of a folder."""
    parts = [*name_parts(settings), *more]
    most_bytes = min(48, 240 // len(parts) - 1)  # a file's name may have 255 bytes, and a character takes up to four
    return "-".join(safe_name(part).encode()[:most_bytes].decode(errors="ignore") for part in parts)


def run_folder(settings: TrainSettings, key: str) -> Path:
    """Return the folder whose name ends in the identity `key`, or else a new name."""
    root = Path(settings.run_root).expanduser()
    new = root / readable_name(settings, f"seed{settings.seed}", key)
    return min(filter(Path.is_dir, root.glob(f"*-{key}")), default=new)


def name_variant(settings: TrainSettings, keys: Iterable[str]) -> str:
    """Spell the overridden `keys` that affect the result, as in "indexing=global,optim.lr=0.001".

    The model, corpus, scale, recipe, tag and seed are left out, because a run's name has them anyway.
    """
    values = flatten(settings.model_dump(mode="json", include=RESULT_SETTINGS - {"seed", "tag"} | {"corpus"}))
    values["trainer.precision"] = settings.trainer.get("precision")
    values["init_from"] = settings.init_from and Path(settings.init_from).name
    keys = set(keys) - {"model.name", "model.controls", "model.block", *(f"corpus.{key}" for key in OPERATIONAL)}
    words = [
        f"{re.sub(_OBVIOUS_PREFIX, '', key)}={in_short(value)}"
        for key, value in sorted(values.items())
        if key in keys or any(key.startswith(f"{table}.") for table in keys if "." in table)
    ]
    return ",".join([*words, *map(in_short, settings.active_callbacks)])


def describe(manifest: Manifest) -> Description:
    """Describe a run by the settings that act on its result. Runs with equal settings are seeds of one model."""
    config = manifest.config
    model = config.model
    sources = {target: code[:8] for target, code in manifest.code.items()}
    shown = config.model_dump(mode="json", include=RESULT_SETTINGS - {"seed"}, exclude={"model": {"controls", "name"}})
    shown |= {"precision": manifest.precision, "init_from": manifest.initial_weights}

    shown_model = shown["model"]
    del shown_model["extended_from"]  # which follows from `init_from`
    if config.task:  # the context follows from the task's examples
        del shown_model["context"]
    if model.graft:
        shown_model["graft"] = model.graft.model_dump(exclude={"source", "shape"}) | {"name": model.graft.name}
    if model.encoding:
        shown_model["encoding"] = {"class": model.encoding.name, **(model.encoding.model_extra or {})}
        del shown_model["scheme"]
        if model.outside_encoding:
            shown_model["encoding"]["source"] = sources[model.encoding.target]

    shown_axes = shown_model["axes"]
    token_rule = model.axes["token"].rule
    if token_rule == "continued":
        shown_axes["token"]["rule"] = "real"
    elif token_rule == "real" and model.indexing == "global" and not config.task:
        shown_model["packing"] = "restarted"  # the token index restarts at each document of a training window
    for name, axis in model.axes.items():
        if model.encoding or model.scheme != "rotary":  # then the axis's rotary settings do not act
            shown_axes[name] = {"rule": shown_axes[name]["rule"]}
        if not isinstance(axis.rule, str):
            shown_axes[name]["rule"]["source"] = sources[axis.rule.target]
    if model.mask_documents and model.axes[DOCUMENT] == AxisSettings(share=0):  # that axis comes with the mask
        del shown_axes[DOCUMENT]

    if config.optim.target in sources:
        shown["optim"]["source"] = sources[config.optim.target]
    if callbacks := config.active_callbacks:
        versions = [sources[plugin.target] for plugin in plugins_in(callbacks) if plugin.target in sources]
        shown["callbacks"] = " ".join([*map(in_short, callbacks), *versions])
    else:  # only a callback lets a validation change the weights
        del shown["validate_every"]
    return Description(
        model.title,
        config.scale_name,
        model.controls,
        flatten(shown),
        config.corpus.name,
        manifest.corpus_fingerprint,
        config.recipe_name,
        model.name,
    )
