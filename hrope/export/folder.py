"""Write an exported folder, whole or not at all. No file in it names a path of the machine that trained the run."""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import safetensors.torch
from tokenizers import Tokenizer
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.dynamic_module_utils import get_imports

from data_modules.store import Store
from data_modules.store.encoder import PUNKT_FILE
from hrope.core.errors import HropeError
from hrope.core.files import atomic_write, file_digest, has_checksum, read_checksums, safe_name, write_json, writing
from hrope.core.plugins import digest_of, plugins_in
from hrope.export.model import FORMAT_VERSION, SEGMENTER_FILE, HropeConfig, Segmenter, reads_structure
from hrope.model.base_models import load, pinned_options
from hrope.runs.run import Run

_INDEX_FILE = ".exported.json"  # the SHA-256 of each file that we wrote, by name
_HARNESS_ANSWER = 256  # the tokens that lm-evaluation-harness generates at most, unless a task says otherwise
_ALWAYS_THERE = {"hrope", "data_modules", "numpy", "torch", "transformers", *sys.stdlib_module_names}
_MODULE = '''"""Lets transformers load this model. Its implementation is in the package hrope."""

{imports}from hrope.export import model


class HropeConfig(model.HropeConfig):
    pass


class HropeForCausalLM(model.HropeForCausalLM):
    config_class = HropeConfig
    copies = {{target: __package__ + copy for target, copy in {copies!r}.items()}}


class HropeModel(HropeForCausalLM):
    has_head = False
'''
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [hrope]
---

# `{name}`

A causal language model with {parameters:,} parameters, trained with hrope for {step:,} of {steps:,} steps. {loss}

It needs hrope with its `pretrained` extra{needs}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("<this folder>", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("<this folder>", trust_remote_code=True)
```

{notes}

## Settings

```yaml
{settings}
```
"""


def export(run: Run, out: Path) -> list[str]:
    """Write the run's model into `out`, and return the Python modules that the model needs beside hrope's own."""
    if run.task:
        raise HropeError(
            f"{run.name} was trained on task={run.task}, so it has no tokenizer, and its token ids do not show its "
            "paragraphs. Only a run on text can be exported. Use this one through hrope.load_run."
        )
    _ = run.model, run.labeller  # these refuse code that is not allowed
    out = out.expanduser().resolve()
    with writing(out):
        _check_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as staging:
            new = Path(staging, "new")
            old = Path(staging, "old")
            needs = _write(run, new)
            write_json(new / _INDEX_FILE, {file.name: file_digest(file) for file in sorted(new.iterdir())})
            _check_replaceable(out)  # again, since writing takes a while
            try:
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
    return needs


def _check_replaceable(out: Path) -> None:
    """Only an empty folder may be replaced, or an earlier export in which nothing was added or changed."""
    if not out.exists():
        return
    if out == Path.cwd() or out.is_file():
        raise HropeError(f"{out} is {'a file' if out.is_file() else 'the current folder'}. Name a new folder.")
    written = read_checksums(out / _INDEX_FILE)
    for file in sorted(out.iterdir()):
        is_index = written and file.name == _INDEX_FILE
        if not is_index and not has_checksum(file, written.get(file.name)):
            raise HropeError(
                f"{out} holds {file.name}, which hrope-export did not write or which has changed since. Nothing was "
                "replaced. Name a new folder."
            )


def _write(run: Run, folder: Path) -> list[str]:
    """Write every file, and return the Python modules that the model needs."""
    model = run.model
    settings = model.settings
    end_of_text = int(run.training_corpus.split("validation").stream.tokens[-1])
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end_of_text)
    files, hashes, needs = _code_files(run)

    saved_settings = settings.model_dump(mode="json")
    base = None
    if graft := settings.graft:
        base = load("AutoConfig", graft.source, **pinned_options(graft)).to_diff_dict()
        base["tie_word_embeddings"] = model.untied_head is None
        if Path(graft.source).is_absolute():
            saved_settings["graft"]["source"] = graft.name
    config = HropeConfig(
        architectures=["HropeForCausalLM"],
        auto_map={
            "AutoConfig": "modeling_hrope.HropeConfig",
            "AutoModel": "modeling_hrope.HropeModel",
            "AutoModelForCausalLM": "modeling_hrope.HropeForCausalLM",
        },
        format_version=FORMAT_VERSION,
        hrope={
            "settings": saved_settings,
            "base": base,
            "seed": run.seed,
            "code": hashes,
            "vocab_size": model.vocab_size,
            "auto_bases": model.auto_bases,
            "end_of_text": end_of_text,
        },
        dtype="float32",
        vocab_size=len(model.head),
        hidden_size=settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        max_position_embeddings=settings.context,
        **special,
    )
    spare = list(range(model.vocab_size, len(model.head)))  # a base model may have more embeddings than tokens
    generation = GenerationConfig(suppress_tokens=spare or None, **special)
    weights = dict(model.named_parameters()) | model.state_dict()  # a graft's own state leaves out its base
    tensors = {f"decoder.{name}": weight.detach().cpu().contiguous() for name, weight in weights.items()}
    files |= {
        "config.json": config.to_json_string().encode(),
        "generation_config.json": generation.to_json_string().encode(),
        "model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        SEGMENTER_FILE: _segmenter(run.training_corpus).model_dump_json().encode(),
        "README.md": _model_card(run, needs).encode(),
    }
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)

    tokenizer = Tokenizer.from_str(run.tokenizer.to_str())
    tokenizer.post_processor = None  # no token is added to a text; a graft reads its start token by itself
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=settings.context,
        model_input_names=["input_ids", "attention_mask"],
        eos_token=tokenizer.id_to_token(end_of_text),
        pad_token=tokenizer.id_to_token(end_of_text),
    ).save_pretrained(folder)
    return needs


def _segmenter(store: Store) -> Segmenter:
    punkt = json.loads((store.folder / PUNKT_FILE).read_bytes())
    if store.encoder.looks_ahead:  # such a store lists the corpus's words, even those that occur once
        short = [word for word in punkt["abbreviations"] if len(word.replace(".", "")) <= 4]
        punkt = {"abbreviations": short, "rules": punkt.get("rules", 1)}
    return Segmenter(
        **store.info.model_dump(include={"layout", "axes", "lengths"}),
        **store.info.settings.model_dump(include={"headings", "separators"}),
        punkt=json.dumps(punkt),
        tokenizer=store.encoder.tokenizer.to_str(),
    )


def _code_files(run: Run) -> tuple[dict[str, bytes], dict[str, str], list[str]]:
    """Return the folder's Python files, the hash of each target's source, and the modules that these sources need.

    A user's file is copied. A package, and whatever that file imports, is only named.
    """
    files = {}
    copies = {}
    hashes = {}
    needs = set()
    for plugin in run.settings.model.plugins:
        target = plugin.target
        top = target.partition(".")[0]
        sources = run.allow(plugin)
        is_only_named = len(sources) > 1 or any(source.is_package for source in sources.values())
        if is_only_named and digest_of(sources) != digest_of(plugin.sources()):
            raise HropeError(
                f"An export needs {', '.join(sources)} to be installed, and they have changed since training. Put the "
                f"run's own copy first: set PYTHONPATH={run.files.code_folder} here and wherever it is loaded."
            )
        path = sources[top].path if top in sources else Path(sys.modules[top].__file__ or "__init__.py")
        if path.name == "__init__.py":
            needs.add(top)
            hashes[target] = plugin.package_digest()
        else:
            # The hash in the name keeps Python from reusing another version of this file, from a model loaded earlier.
            name = re.sub(r"\W", "_", f"own_{top}_{file_digest(path)[:8]}")
            files[f"{name}.py"] = path.read_bytes()
            copies[target] = f".{name}{target.removeprefix(top)}"
            hashes[target] = run.manifest.code[target]
            needs.update(get_imports(path))
    # transformers carries along the files that modeling_hrope.py imports in this form.
    imports = "".join("from {} import {}\n".format(*copy.rsplit(".", 1)) for copy in copies.values())
    files["modeling_hrope.py"] = _MODULE.format(imports=imports, copies=copies).encode()
    return files, hashes, sorted(needs - _ALWAYS_THERE)


def limits(run: Run) -> Iterator[str]:
    """Yield what a user of this export must know, in whole sentences."""
    store = run.training_corpus
    if reads_structure(run.settings.model):
        if store.info.settings.separators == "drop":
            yield (
                "With corpus.separators=drop, token ids do not show the paragraphs: it needs coords, and cannot "
                "generate."
            )
        elif store.encoder.looks_ahead:
            yield (
                "Its corpus was cut by earlier rules, which looked ahead. The derived coordinates do not, so a few "
                "boundaries differ from those in training. Pass coords for the run's exact logits."
            )
    if run.context <= _HARNESS_ANSWER:
        yield (
            "In a generation task, lm-evaluation-harness keeps this model's whole window for the answer, and stops. "
            f"Give it --gen_kwargs max_gen_toks={run.context // 4}."
        )
    if run.settings.model.graft:
        yield "Its weights include those of its base model, whose licence applies to them."


def _model_card(run: Run, needs: list[str]) -> str:
    info = run.training_corpus.info
    title = run.settings.model.title
    settings = {
        "model.name": title,
        **run.description.settings,
        "seed": run.seed,
        "corpus.name": info.settings.name,
        "corpus.headings": info.settings.headings,
        "corpus.separators": info.settings.separators,
        "corpus.layout": info.layout,
        "corpus.training_tokens": info.splits["train"].tokens,
        "corpus.fingerprint": info.fingerprint,
        "identity": run.manifest.identity,
        "commit": run.manifest.commit,
    }
    if "callbacks" in settings:  # their arguments may be paths
        settings["callbacks"] = [plugin.name for plugin in plugins_in(run.settings.active_callbacks)]
    loss = _validation_loss(run)
    return _CARD.format(
        name=safe_name(title),
        parameters=sum(weight.numel() for weight in run.model.parameters()),
        step=run.step,
        steps=run.settings.steps,
        loss="These weights were not validated."
        if loss is None
        else f"Its validation loss is {loss:.4f} nats a token.",
        needs="".join(f", and the Python module `{safe_name(name)}`" for name in needs),
        notes=" ".join([f"It was trained on windows of {run.context:,} tokens.", *limits(run)]),
        settings="\n".join(f"{json.dumps(key)[1:-1]}: {json.dumps(value)}" for key, value in settings.items()),
    )


def _validation_loss(run: Run) -> float | None:
    """Return the validation loss of the run's chosen weights, if they were validated."""
    manifest = run.manifest
    if manifest.status == "finished" and run.step == manifest.step:
        return manifest.last_validation_loss
    if run.step == manifest.best_step:
        return manifest.best_validation_loss
    file = run.files.metrics_file
    return pd.read_csv(file, index_col="step")["val_loss"].dropna().to_dict().get(run.step) if file.is_file() else None
