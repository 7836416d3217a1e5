"""The analyses for notebooks and scripts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from hrope.analyses.evaluate import ANALYSES, Results, evaluate
from hrope.config import EvaluateSettings
from hrope.report.outputs import draw
from hrope.validation import parse_settings

Runs = str | Path | Sequence[str | Path] | None
Analyses = str | Sequence[str] | Mapping[str, Mapping[str, Any]]


def analyze(runs: Runs, analysis: Analyses = "well", **settings: Any) -> pd.DataFrame:
    """The results table of `evaluate.py`, for the runs below one folder or several.

    `analysis` is a name, several, or a dict from names to their settings. Further keywords are
    those of `evaluate.py` (`split="validation"`) or of the chosen analyses (`min_pairs=500`).
    """
    return _evaluate(runs, analysis, settings).table


def figures(runs: Runs, analysis: Analyses = "well", **settings: Any) -> dict[str, Figure]:
    """The report's figures by name, for the same arguments as `analyze`."""
    return {plate.name: plate.figure for plate in draw(_evaluate(runs, analysis, settings))}


def _evaluate(runs: Runs, analysis: Analyses, settings: dict[str, Any]) -> Results:
    names = [analysis] if isinstance(analysis, str) else list(analysis)
    chosen = {name: dict(analysis[name]) if isinstance(analysis, Mapping) else {} for name in names}
    general = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    for name in chosen.keys() & ANALYSES.keys():
        fields = ANALYSES[name].model_fields
        for key in settings:
            if key in fields:
                chosen[name][key] = settings[key]
                general.pop(key, None)
            elif "well" in fields and key in ANALYSES["well"].model_fields:
                chosen[name].setdefault("well", {})[key] = settings[key]
                general.pop(key, None)
    places = runs if runs is None else [str(runs)] if isinstance(runs, str | Path) else list(map(str, runs))
    results = evaluate(parse_settings(EvaluateSettings, general | {"runs": places, "analysis": chosen}))
    results.warn()
    return results
