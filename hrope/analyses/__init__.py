"""The built-in analyses. An `Analysis` in any module here is found by its `name`, and needs no other registration."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hrope.core.errors import unknown_choice
from hrope.core.plugins import Plugin
from hrope.core.settings import parse_settings
from hrope.evaluation.analysis import Analysis, UserAnalysis


def _classes_by_name() -> dict[str, type[Analysis]]:
    return {
        member.name: member
        for module in pkgutil.iter_modules(__path__, f"{__name__}.")
        for member in vars(import_module(module.name)).values()
        if isinstance(member, type(Analysis)) and "name" in vars(member)
    }


NAMES = sorted(_classes_by_name())


def analysis_class(name: str) -> type[Analysis]:
    if name not in NAMES:
        raise unknown_choice("analysis", name, NAMES)
    return _classes_by_name()[name]


def choose_analyses(chosen: Mapping[str, Mapping[str, Any]]) -> dict[str, Analysis]:
    """Build the analyses from the settings under `analysis`. An entry with a `_target_` is a user's own function."""
    analyses = {
        name: UserAnalysis(plugin=parse_settings(Plugin, settings, f"analysis.{name}"))
        if "_target_" in settings
        else parse_settings(analysis_class(name), settings, f"analysis.{name}")
        for name, settings in chosen.items()
    }
    return {name: analysis.with_shared_settings(analyses.values()) for name, analysis in analyses.items()}
