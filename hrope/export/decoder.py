"""Describe a run's `Decoder` without a path of this machine, and build it again from that description."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.model.base_models import folder_revision, load, pinned_options
from hrope.model.build import build_model
from hrope.model.decoder import Decoder


def describe_decoder(decoder: Decoder, seed: int, code: dict[str, str]) -> dict[str, Any]:
    """`code` has the hash of the source of each `_target_`."""
    settings, base = decoder.settings.model_dump(mode="json"), None
    if graft := decoder.settings.graft:
        base = load("AutoConfig", graft.source, **pinned_options(graft)).to_diff_dict()
        base["tie_word_embeddings"] = decoder.untied_head is None
        settings["graft"]["source"] = graft.name if Path(graft.source).is_absolute() else graft.source
    sizes = {"vocab_size": decoder.vocab_size, "auto_bases": decoder.auto_bases}
    return {"settings": settings, "base": base, "seed": seed, "code": code, **sizes}


def settings_with_code(description: dict[str, Any], copies: dict[str, str]) -> ModelSettings:
    """Point each `_target_` at its entry in `copies`. One that has none must be installed, and be unchanged."""

    def resolved(value: Any) -> Any:
        if not (isinstance(value, dict) and value.get("_target_") in description["code"]):
            return value
        if (target := value["_target_"]) in copies:
            return value | {"_target_": copies[target]}
        if Plugin(**value).package_digest() != description["code"][target]:
            raise HropeError(f"The source of {target} is not that with which this model was trained. Install that.")
        return value

    settings = description["settings"]
    axes = {name: axis | {"rule": resolved(axis["rule"])} for name, axis in settings["axes"].items()}
    return ModelSettings.model_validate(settings | {"axes": axes, "encoding": resolved(settings["encoding"])})


def build_decoder(description: dict[str, Any], settings: ModelSettings) -> Decoder:
    """Return the decoder, ready for its weights. Those of a graft include its base's, so no base is downloaded."""
    arguments = description["vocab_size"], description["auto_bases"], description["seed"]
    if not settings.graft:
        return build_model(settings, *arguments)
    config = AutoConfig.for_model(**description["base"])
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    with tempfile.TemporaryDirectory() as folder:  # a graft reads its base from a folder; these zeros take no room
        config.save_pretrained(folder)
        zeros = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
        torch.save(zeros, Path(folder, "pytorch_model.bin"))
        blank = {"source": folder, "revision": folder_revision(Path(folder)), "train_base": True}
        return build_model(settings.model_copy(update={"graft": settings.graft.model_copy(update=blank)}), *arguments)
