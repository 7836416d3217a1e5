"""What decides whether two models may be pooled or paired, and how they are labelled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hrope.runs.identity import RESULT_SETTINGS
from hrope.runs.manifest import Manifest


@dataclass(frozen=True)
class Description:
    model: str
    scale: str
    controls: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key: all that matters but the seed
    trained_on: str | None = None  # the name of the corpus
    training_fingerprint: str | None = None


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def describe(manifest: Manifest) -> Description:
    config = manifest.config
    chosen = config.model_dump(mode="json", include=RESULT_SETTINGS - {"seed"}, exclude={"model": {"controls", "name"}})
    chosen |= {"precision": manifest.precision, "init_from": manifest.initial_weights}
    for name, axis in config.model.axes.items():
        if not isinstance(axis.rule, str):
            chosen["model"]["axes"][name]["rule"]["source"] = manifest.code[axis.rule.target][:8]
    return Description(
        config.model.name,
        config.scale_name,
        config.model.controls,
        flatten(chosen),
        config.corpus.name,
        manifest.corpus_fingerprint,
    )
