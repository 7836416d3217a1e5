"""The built-in analyses, one question each. A module here is found by its name, and needs no other registration."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hrope.core.errors import unknown_choice
from hrope.core.plugins import Plugin
from hrope.core.settings import parse_settings
from hrope.evaluation.analysis import Analysis
from hrope.evaluation.user_analysis import UserAnalysis

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def analysis_class(name: str) -> type[Analysis]:
    """The class with that `name` in the module of that name."""
    if name not in NAMES:
        raise unknown_choice("analysis", name, NAMES)
    members = vars(import_module(f"{__name__}.{name}")).values()
    return next(kind for kind in members if isinstance(kind, type) and vars(kind).get("name") == name)


def choose_analyses(chosen: Mapping[str, Mapping[str, Any]]) -> dict[str, Analysis]:
    """The analyses for the settings under `analysis`. One with a `_target_` is a user's own function."""
    analyses = {
        name: UserAnalysis(plugin=parse_settings(Plugin, settings, f"analysis.{name}"))
        if "_target_" in settings
        else parse_settings(analysis_class(name), settings, f"analysis.{name}")
        for name, settings in chosen.items()
    }
    return {name: analysis.with_shared_settings(analyses.values()) for name, analysis in analyses.items()}
