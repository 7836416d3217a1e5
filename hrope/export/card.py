"""The model card of an exported run. It names no file or folder of the machine that trained it."""

import json
from collections.abc import Iterator

import pandas as pd

from hrope.core.files import safe_name
from hrope.core.plugins import plugins_in
from hrope.export.coordinates import reads_structure
from hrope.runs.manifest import METRICS_FILE
from hrope.runs.run import Run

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


def limits(run: Run) -> Iterator[str]:
    """What a user of this export must know, in whole sentences."""
    model, store = run.settings.model, run.training_corpus
    if reads_structure(model) and store.info.settings.separators == "drop":
        yield "With corpus.separators=drop, token ids do not show the paragraphs: it needs coords, and cannot generate."
    elif reads_structure(model) and store.encoder.looks_ahead:
        yield (
            "Its corpus was cut by earlier rules, which looked ahead. The derived coordinates do not, so a few "
            "boundaries differ from those in training. Pass coords for the run's exact logits."
        )
    if model.graft:
        yield "Its weights include those of its base model, whose licence applies to them."


def model_card(run: Run, needs: list[str]) -> str:
    info, manifest = run.training_corpus.info, run.manifest
    settings = {"model.name": run.settings.model.title, **run.description.settings, "seed": run.seed}
    if "callbacks" in settings:  # their arguments may be paths
        settings["callbacks"] = [plugin.name for plugin in plugins_in(run.settings.active_callbacks)]
    corpus = info.settings.model_dump(include={"name", "headings", "separators"})
    corpus |= {"layout": info.layout, "training_tokens": info.splits["train"].tokens, "fingerprint": info.fingerprint}
    settings |= {f"corpus.{key}": value for key, value in corpus.items()}
    settings |= {"identity": manifest.identity, "commit": manifest.commit}
    return _CARD.format(
        name=safe_name(run.settings.model.title),
        parameters=sum(weight.numel() for weight in run.model.parameters()),
        step=run.step,
        steps=run.settings.steps,
        loss=_loss(run),
        needs="".join(f", and the Python module `{safe_name(name)}`" for name in needs),
        notes=" ".join([f"It was trained on windows of {run.context:,} tokens.", *limits(run)]),
        settings="\n".join(f"{json.dumps(key)[1:-1]}: {json.dumps(value)}" for key, value in settings.items()),
    )


def _loss(run: Run) -> str:
    manifest = run.manifest
    losses = {manifest.best_step: manifest.best_validation_loss}
    if manifest.status == "finished":
        losses[manifest.step] = manifest.last_validation_loss
    if run.step not in losses and (file := run.folder / METRICS_FILE).is_file():
        losses = pd.read_csv(file, index_col="step")["val_loss"].dropna().to_dict()
    if (loss := losses.get(run.step)) is None:
        return "These weights were not validated."
    return f"Its validation loss is {loss:.4f} nats a token."
