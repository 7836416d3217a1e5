"""A label rule, a corpus and an analysis from outside hrope. conf/ names each by its `_target_`.

hrope-train --config-dir conf model=coarse corpus=docstrings scale=tiny
hrope-evaluate --config-dir conf 'analysis=[own_paragraph,well]' allow_code=true
"""

import importlib
import inspect
from collections.abc import Iterator

import numpy as np

import hrope


def every_few_paragraphs(request: hrope.LabelRequest, size: int) -> np.ndarray:
    """A label rule: one label for each `size` paragraphs."""
    return request.true["paragraph"] // size


def docstrings(path: str | None, modules: list[str]) -> Iterator[str]:
    """A corpus: each docstring of some modules is a document."""
    for name in modules:
        for _, member in inspect.getmembers(importlib.import_module(name), callable):
            if len(text := inspect.getdoc(member) or "") > 300:
                yield text


def own_paragraph(run: hrope.Run, window: hrope.Window) -> dict[str, float]:
    """An analysis: how much attention stays inside the query's own paragraph."""
    paragraph = window.true["paragraph"]
    attention = run.attention(window.tokens, window.coords).mean(dim=(0, 1)).cpu()
    return {"share": (attention * (paragraph[:, None] == paragraph)).sum(dim=1).mean().item()}
