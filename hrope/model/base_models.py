"""Find a pretrained model on the Hub or in a folder, pin its revision, and load it. No remote code is run."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from data_modules.build.tokenizer import download_configs, start_token
from hrope.config import BaseShape, GraftSettings, ModelSettings, TrainSettings
from hrope.core.errors import HropeError, explained, one_line
from hrope.core.files import file_digest
from hrope.core.seeds import digest

GRAFT_FAMILIES = ("llama", "qwen2", "gpt_neox")
# In the order in which transformers looks for them. An index lists the shards of a large model.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_explained = partial(explained, keys="graft and model.graft.revision", instead="name a folder with the model's files")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise HropeError("A pretrained model needs transformers. Install hrope with its `pretrained` extra.") from None
    transformers.utils.logging.disable_progress_bar()
    return transformers


def load(kind: str, location: str, **options: Any) -> Any:
    """Call `from_pretrained` on the Auto class of transformers that `kind` names."""
    auto_class = getattr(import_transformers(), kind)
    try:
        return auto_class.from_pretrained(location, trust_remote_code=False, **options)
    except Exception as error:  # the Hub's client, safetensors and transformers each raise their own
        raise HropeError(f"Could not load {location}: {one_line(error)}") from error


def load_language_model(location: str, **options: Any) -> Any:
    """Load a causal language model in float32."""
    model, report = load("AutoModelForCausalLM", location, dtype="float32", output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):  # transformers would fill these weights with random numbers
        raise HropeError(f"{location} has no weights for {', '.join(missing[:3])}. Name a whole language model.")
    return model


def blank_language_model(config: dict[str, Any]) -> Any:
    """Build the model that a config describes, with weights that are yet to be filled."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype="float32")
    model.tie_weights()
    return model


def folder_content(folder: Path) -> list[str]:
    """Return the checksums of the files that define a model."""
    return [file_digest(file) for file in sorted(folder.iterdir()) if file.suffix in (".json", ".safetensors", ".bin")]


def pinned_options(graft: GraftSettings) -> dict[str, Any]:
    """Return the options with which `load` gets exactly the weights that a run was trained on."""
    folder = Path(graft.source)
    if not folder.is_absolute():
        return {"revision": graft.revision}
    if not folder.is_dir():
        raise HropeError(
            f"The base model {folder} is gone. Put it back, or write its new place into the run's run.json, "
            "at config.model.graft.source."
        )
    if _folder_revision(folder) != graft.revision:
        raise HropeError(
            f"The base model in {folder} has changed: its files no longer have the hash {graft.revision}, so the "
            "grafted weights would not fit them. Restore those files, or train again."
        )
    return {}


def fetch_weights(graft: GraftSettings) -> None:
    """Download all that a pinned graft needs, so that it loads on a machine without a network. Nothing is loaded."""
    if Path(graft.source).is_absolute():
        return
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    _tokenizer_file(graft.source, graft.revision)
    download = partial(hf_hub_download, graft.source, revision=graft.revision)
    with _explained(f"a weights file of {graft.source}"):
        for name in _WEIGHT_FILES:
            try:
                file = Path(download(name))
                break
            except EntryNotFoundError:
                if name == _WEIGHT_FILES[-1]:
                    raise
        if file.suffix == ".json":
            for shard in sorted(set(json.loads(file.read_bytes())["weight_map"].values())):
                download(shard)


def _folder_revision(folder: Path) -> str:
    """Return the hash that pins a folder, as a commit pins a model on the Hub."""
    return digest(folder_content(folder))[:40]


def with_base(settings: TrainSettings, pin: bool = True) -> TrainSettings:
    """Fill in a graft's settings with its base's shape, revision, tokenizer and start token.

    Without `pin`, only the shape is filled in, and only config.json is read.
    """
    graft = settings.model.graft
    if graft is None:
        return settings
    folder = Path(graft.source).expanduser().resolve()
    source = str(folder) if folder.is_dir() else graft.source
    revision = graft.revision
    config = _file(source, "config.json", revision)
    shape = _read_shape(config, graft.source)
    corpus = settings.corpus
    start = graft.start_token
    if pin:
        if not folder.is_dir():
            revision = config.parent.name  # the Hub's client keeps a file in a folder that is named after the commit
        elif not revision:
            revision = _folder_revision(folder)
        corpus = corpus.model_copy(update={"tokenizer": str(_tokenizer_file(source, revision))})
        if start == "auto":
            start = start_token(corpus.tokenizer)
    if isinstance(start, int) and start >= shape.vocab_size:
        raise HropeError(f"graft={graft.source} has no token {start} to start with. Change model.graft.start_token.")
    longest = shape.max_position_embeddings - int(isinstance(start, int))  # a start token takes one position
    if settings.model.context > longest:
        raise HropeError(f"graft={graft.source} reads {longest} tokens of text at most. Lower model.context.")
    model: dict[str, Any] = settings.model.model_dump() | {
        "graft": graft.model_dump() | {"source": source, "revision": revision, "shape": shape, "start_token": start},
        "layers": shape.num_hidden_layers,
        "heads": shape.num_attention_heads,
        "width": shape.hidden_size,
        "dropout": 0.0,
    }
    model["axes"]["token"] = {"share": 0, "rule": "reading_order"}  # for the base's own rotary encoding
    return settings.model_copy(update={"model": ModelSettings(**model), "corpus": corpus})


def _file(source: str, name: str, revision: str | None) -> Path:
    """Return one of a base model's files, from its folder or downloaded from the Hub."""
    file = Path(source, name)
    if file.is_absolute():
        if not file.is_file():
            raise HropeError(f"graft={source} has no {name}. Name a folder that `save_pretrained` wrote, or a Hub id.")
        return file
    from huggingface_hub import hf_hub_download

    with _explained(f"{name} of {source}"):
        return Path(hf_hub_download(source, name, revision=revision))


def _tokenizer_file(source: str, revision: str | None) -> Path:
    """Return the base model's tokenizer.json, with the configs that name its special tokens beside it."""
    file = _file(source, "tokenizer.json", revision)
    if not Path(source).is_absolute():
        with _explained(f"the tokenizer of {source}"):
            download_configs(source, revision=file.parent.name)
    return file


def _read_shape(file: Path, name: str) -> BaseShape:
    """Read a config.json, and refuse a model that cannot be grafted onto."""
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise HropeError(f"{file} is no model's config ({error}). Restore it.") from error
    family = config.get("model_type")
    if family not in GRAFT_FAMILIES:
        rotary = any("rope" in key or "rotary" in key for key in config)
        reason = "a family that is not supported" if rotary else "whose config shows no rotary positions"
        raise HropeError(
            f"graft={name} is of the type {family}, {reason}. Choices: a model of the type {', '.join(GRAFT_FAMILIES)}."
        )
    if config.get("use_sliding_window"):
        raise HropeError(f"graft={name} attends in a sliding window, which a graft would not keep. Name another.")
    try:
        return BaseShape(**{key: value for key, value in config.items() if key in BaseShape.model_fields})
    except ValidationError as error:
        raise HropeError(f"{file} has no usable {error.errors()[0]['loc'][0]}. Restore it.") from error
