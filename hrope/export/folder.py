"""Write an exported folder, whole or not at all."""

import json
import re
import sys
import tempfile
from pathlib import Path

import safetensors.torch
from tokenizers import Tokenizer
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.dynamic_module_utils import get_imports

from hrope.core.errors import HropeError
from hrope.core.files import atomic_write, file_digest, write_error, write_json
from hrope.core.user_code import digest_of
from hrope.export.card import model_card
from hrope.export.coordinates import SEGMENTER_FILE, Segmenter
from hrope.export.decoder import describe_decoder
from hrope.export.model import FORMAT_VERSION, HropeConfig
from hrope.runs.manifest import CODE_FOLDER
from hrope.runs.run import Run

_INDEX_FILE = ".exported.json"  # the SHA-256 of each file that we wrote, by name
_ALWAYS_THERE = {"hrope", "data_modules", "numpy", "torch", "transformers", *sys.stdlib_module_names}
_MODULE = '''"""Lets transformers load this model. Its implementation is in the package hrope."""

{imports}from hrope.export import model


class HropeConfig(model.HropeConfig):
    pass


class HropeForCausalLM(model.HropeForCausalLM):
    config_class = HropeConfig
    copies = {{target: __package__ + copy for target, copy in {copies!r}.items()}}
'''


def export(run: Run, out: Path) -> list[str]:
    """Write the run's model into `out`, and return the Python modules that it needs beside hrope's own."""
    if run.task:
        raise HropeError(
            f"{run.name} was trained on task={run.task}, so it has no tokenizer, and its token ids do not show its "
            "paragraphs. Only a run on text can be exported. Use this one through hrope.load_run."
        )
    _ = run.model, run.labeller  # these refuse code that is not allowed
    out = out.expanduser().resolve()
    try:
        _check_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as staging:
            new, old = Path(staging, "new"), Path(staging, "old")
            needs = _write(run, new)
            write_json(new / _INDEX_FILE, {file.name: file_digest(file) for file in sorted(new.iterdir())})
            _check_replaceable(out)
            try:
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
    except OSError as error:
        raise write_error(out, error) from error
    return needs


def _check_replaceable(out: Path) -> None:
    """Only an empty folder may be replaced, or an earlier export in which nothing was added or changed."""
    if out == Path.cwd() or out.is_file():
        raise HropeError(f"{out} is {'a file' if out.is_file() else 'the current folder'}. Name a new folder.")
    try:
        written = dict(json.loads((out / _INDEX_FILE).read_bytes()))
        written[_INDEX_FILE] = file_digest(out / _INDEX_FILE)
    except (OSError, ValueError, TypeError):
        written = {}
    for file in sorted(out.iterdir()) if out.exists() else ():
        if not (file.name in written and file.is_file() and file_digest(file) == written[file.name]):
            raise HropeError(
                f"{out} holds {file.name}, which hrope-export did not write or which has changed since. Nothing was "
                "replaced. Name a new folder."
            )


def _write(run: Run, folder: Path) -> list[str]:
    decoder, settings, store = run.model, run.settings.model, run.training_corpus
    end = int(store.split("validation").stream.tokens[-1])
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    files, code, needs = _code_files(run)
    config = HropeConfig(
        architectures=["HropeForCausalLM"],
        auto_map={
            "AutoConfig": "modeling_hrope.HropeConfig",
            "AutoModelForCausalLM": "modeling_hrope.HropeForCausalLM",
        },
        format_version=FORMAT_VERSION,
        hrope=describe_decoder(decoder, run.seed, code) | {"end_of_text": end},
        dtype="float32",
        vocab_size=len(decoder.head),
        hidden_size=settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        max_position_embeddings=settings.context,
        **special,
    )
    spare = list(range(decoder.vocab_size, len(decoder.head)))  # a base model may have more embeddings than tokens
    generation = GenerationConfig(use_cache=False, suppress_tokens=spare or None, **special)
    weights = dict(decoder.named_parameters()) | decoder.state_dict()  # a graft's own state leaves out its base
    tensors = {f"decoder.{name}": weight.detach().cpu().contiguous() for name, weight in weights.items()}
    files |= {
        "config.json": config.to_json_string().encode(),
        "generation_config.json": generation.to_json_string().encode(),
        "model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        SEGMENTER_FILE: Segmenter.of(store).model_dump_json().encode(),
        "README.md": model_card(run, needs).encode(),
    }
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)
    tokenizer = Tokenizer.from_str(run.tokenizer.to_str())
    tokenizer.post_processor = None  # it adds no token to a text; a graft reads its start token by itself
    roles = dict.fromkeys(("eos_token", "pad_token"), tokenizer.id_to_token(end))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=settings.context,
        model_input_names=["input_ids", "attention_mask"],
        **roles,
    ).save_pretrained(folder)
    return needs


def _code_files(run: Run) -> tuple[dict[str, bytes], dict[str, str], list[str]]:
    """Return the folder's Python files, the hash of each target's source, and the modules that they need.

    A user's file is copied. A package, and whatever that file imports, is only named.
    """
    files, copies, code, needs = {}, {}, {}, set()
    for plugin in run.settings.model.plugins:
        target, sources = plugin.target, run.allow(plugin)
        top, code[target] = target.partition(".")[0], run.manifest.code[target]
        is_only_named = len(sources) > 1 or any(source.is_package for source in sources.values())
        if is_only_named and digest_of(sources) != digest_of(plugin.sources()):
            raise HropeError(
                f"An export needs {', '.join(sources)} to be installed, and they have changed since training. Put the "
                f"run's own copy first: set PYTHONPATH={run.folder / CODE_FOLDER} here and wherever it is loaded."
            )
        path = sources[top].path if top in sources else Path(sys.modules[top].__file__ or "__init__.py")
        if path.name == "__init__.py":
            needs.add(top)
            code[target] = plugin.package_digest()
        else:
            # The hash keeps Python from reusing another version of this file, from a model that it loaded earlier.
            name = re.sub(r"\W", "_", f"own_{top}_{file_digest(path)[:8]}")
            files[f"{name}.py"] = path.read_bytes()
            copies[target] = f".{name}{target.removeprefix(top)}"
            needs.update(get_imports(path))
    # transformers carries along the files that this one imports in this form.
    imports = "".join("from {} import {}\n".format(*copy.rsplit(".", 1)) for copy in copies.values())
    files["modeling_hrope.py"] = _MODULE.format(imports=imports, copies=copies).encode()
    return files, code, sorted(needs - _ALWAYS_THERE)
