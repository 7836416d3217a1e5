"""Training and the analyses, for notebooks and scripts."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.figure import Figure

from hrope.analyses import NAMES, analysis_class, choose_analyses
from hrope.config import EvaluateSettings
from hrope.core.settings import parse_settings
from hrope.evaluation.engine import Results, evaluate
from hrope.report.figures import draw

if TYPE_CHECKING:
    from data_modules.datamodule import CorpusDataModule
    from hrope.training.module import LanguageModel

Runs = str | Path | Sequence[str | Path] | None
Analyses = str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None


# The keys of `train.py` that describe its Trainer and its run folder.
_TRAINER_KEYS = {
    *("trainer", "logger", "run_root", "tag", "dry_run", "snapshots", "probe_documents", "evaluation"),
    *("validate_every", "checkpoint_every", "log_every"),
}


def build(*overrides: str) -> "tuple[LanguageModel, CorpusDataModule]":
    """The LightningModule and LightningDataModule that `train.py` would train, for a Trainer of your own.

    `overrides` are those of `train.py`, such as "model=random_axial". The corpus is prepared now.
    One epoch holds all the `steps`, so `Trainer(max_epochs=1)` trains as the command does.

    >>> module, data = hrope.build("model=random_axial", "corpus=text", f"corpus.path={texts}", "scale=tiny")
    >>> module.plan.steps, len(data.train_dataloader())
    (20, 20)
    """
    from hrope.cli.arguments import parse_arguments
    from hrope.cli.compose import compose, refuse_idle_settings, train_settings
    from hrope.training.parts import build_parts
    from hrope.training.plan import plan_job

    arguments = parse_arguments(list(overrides))
    if idle := [key for key in arguments.keys() if key.partition(".")[0] in _TRAINER_KEYS]:  # noqa: SIM118
        logging.getLogger("hrope").warning("hrope.build makes no Trainer, so it has no use for %s.", ", ".join(idle))
    config = compose("train", arguments.overrides)
    refuse_idle_settings(arguments, config)
    settings = train_settings(config, ())
    return build_parts(plan_job(settings), settings.micro_batch_size or settings.batch_size, world_size=1)


def analyze(runs: Runs, analysis: Analyses = None, **settings: Any) -> pd.DataFrame:
    """The results table of `evaluate.py`, for the runs below one folder or several.

    `analysis` is a name, several, or a dict from names to their settings. By default it is "well", or "task" for
    runs on a task. Further keywords are those of `evaluate.py` (`split="validation"`) or of the chosen analyses
    (`min_pairs=500`).

    >>> hrope.analyze(folder, "loss", max_documents=8)["quantity"].unique().tolist()
    ['loss', 'perplexity', 'bits_per_byte']
    """
    return _evaluate(runs, analysis, settings).table


def figures(runs: Runs, analysis: Analyses = None, **settings: Any) -> dict[str, Figure]:
    """The report's figures by name, for the same arguments as `analyze`.

    >>> hrope.figures(folder, "loss", max_documents=8)["training"].savefig("training.pdf")
    """
    return {shown.name: shown.figure for shown in draw(_evaluate(runs, analysis, settings))}


def _evaluate(runs: Runs, analysis: Analyses, settings: dict[str, Any]) -> Results:
    names = ["well", "task"] if analysis is None else [analysis] if isinstance(analysis, str) else list(analysis)
    chosen = {name: dict(analysis[name]) if isinstance(analysis, Mapping) else {} for name in names}
    general = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    for name in chosen.keys() & NAMES:
        fields = analysis_class(name).model_fields
        for key in settings:
            if key in fields:
                chosen[name][key] = settings[key]
                general.pop(key, None)
            elif "well" in fields and key in analysis_class("well").model_fields:
                chosen[name].setdefault("well", {})[key] = settings[key]
                general.pop(key, None)
    places = runs if runs is None else [str(runs)] if isinstance(runs, str | Path) else list(map(str, runs))
    parsed = parse_settings(EvaluateSettings, general | {"runs": places, "analysis": chosen})
    results = evaluate(parsed, choose_analyses(parsed.analysis), by_default=analysis is None)
    for warning in results.warnings:
        logging.getLogger("hrope").warning("%s", warning)
    return results
