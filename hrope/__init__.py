"""Train small transformers with paragraph, sentence and token rotary blocks, and measure them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data_modules.datamodule import CorpusDataModule
    from data_modules.heldout import Window
    from hrope.api import analyze, build, figures, train
    from hrope.audit import check_encoding
    from hrope.core.errors import HropeError
    from hrope.encodings.interface import Encoding
    from hrope.encodings.rotary import HierarchicalRotary
    from hrope.export.attached import attach
    from hrope.model.labels import LabelRequest
    from hrope.model.pretrained import load_pretrained
    from hrope.report.attention import plot_attention
    from hrope.runs.run import Run, load_run
    from hrope.training.module import LanguageModel

_HOMES = {
    "CorpusDataModule": "data_modules.datamodule",
    "Encoding": "hrope.encodings.interface",
    "HierarchicalRotary": "hrope.encodings.rotary",
    "HropeError": "hrope.core.errors",
    "LabelRequest": "hrope.model.labels",
    "LanguageModel": "hrope.training.module",
    "Run": "hrope.runs.run",
    "Window": "data_modules.heldout",
    "analyze": "hrope.api",
    "attach": "hrope.export.attached",
    "build": "hrope.api",
    "check_encoding": "hrope.audit",
    "figures": "hrope.api",
    "load_pretrained": "hrope.model.pretrained",
    "load_run": "hrope.runs.run",
    "plot_attention": "hrope.report.attention",
    "train": "hrope.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    """Import on first use, so that `import hrope` costs nothing."""
    if name == "encodings":
        return import_module("hrope.encodings")
    if name not in _HOMES:
        raise AttributeError(f"module 'hrope' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
