"""What the server that forks the tests' commands has already imported."""

import gc
from importlib import import_module

gc.disable()
for name in (
    *("hrope.training.fit", "hrope.report.outputs", "hrope.analyses", "helpers"),
    *(f"hrope.cli.{command}" for command in ("train", "launchers", "commands")),
    *("data_modules.build.builder", "nltk", "wandb", "matplotlib.backends.backend_pdf", "pytest"),
):
    import_module(name)
import_module("hrope.cli.compose").compose("train", [])  # Hydra finds its plug-ins
gc.freeze()  # a collection would copy every page of the fork
gc.enable()
