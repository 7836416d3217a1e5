"""One evaluation: open the subjects, measure what is missing, and gather the results."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from data_modules.base import unknown_choice
from data_modules.cache import open_store
from data_modules.encoder import TOKENIZER_FILE
from data_modules.plugins import Plugin
from hrope.analyses.corpus_stats import CorpusStats
from hrope.analyses.dose import Dose
from hrope.analyses.embeddings import Embeddings
from hrope.analyses.geometry import Geometry
from hrope.analyses.heads import Heads
from hrope.analyses.interventions import Interventions
from hrope.analyses.length import Length
from hrope.analyses.loss import Loss
from hrope.analyses.outside import Outside
from hrope.analyses.retrieval import Retrieval
from hrope.analyses.rows import COLUMNS, Row
from hrope.analyses.shuffle import Shuffle
from hrope.analyses.study import Analysis, Exhibit, Study
from hrope.analyses.subject import Subject
from hrope.analyses.substitution import Substitution
from hrope.analyses.well import Well
from hrope.analyses.workers import choose_devices, measure_all
from hrope.config import EvaluateSettings
from hrope.pretrained.model import Pretrained
from hrope.runs.discovery import find_runs
from hrope.runs.manifest import METRICS_FILE
from hrope.runs.run import Run
from hrope.stats.intervals import Estimate
from hrope.validation import parse_settings

ANALYSES: dict[str, type[Analysis]] = {
    kind.name: kind
    for kind in (
        Loss,
        Well,
        Interventions,
        Dose,
        Shuffle,
        Substitution,
        CorpusStats,
        Heads,
        Geometry,
        Embeddings,
        Length,
        Retrieval,
    )
}


@dataclass(frozen=True)
class Results:
    table: pd.DataFrame
    models: pd.DataFrame  # a row per run: corpus, model, run, seed, step, scale, trained_on
    training: pd.DataFrame  # every run's metrics.csv, with its corpus, model and run
    exhibits: list[Exhibit]
    notices: list[str]
    left_out: dict[str, str]
    settings: EvaluateSettings
    runs: list[Run]

    def warn(self) -> None:
        for message in (*(f"Left out {folder}: {why}" for folder, why in self.left_out.items()), *self.notices):
            logging.getLogger("hrope").warning("%s", message)


def choose_analyses(chosen: Mapping[str, Mapping[str, Any]]) -> dict[str, Analysis]:
    analyses: dict[str, Analysis] = {}
    for name, settings in chosen.items():
        if "_target_" in settings:
            analyses[name] = Outside(plugin=parse_settings(Plugin, settings, f"analysis.{name}"))
        elif name in ANALYSES:
            analyses[name] = parse_settings(ANALYSES[name], settings, f"analysis.{name}")
        else:
            raise unknown_choice("analysis", name, ANALYSES)
    return {name: analysis.beside(analyses.values()) for name, analysis in analyses.items()}


def evaluate(settings: EvaluateSettings) -> Results:
    analyses = choose_analyses(settings.analysis)
    devices = choose_devices(settings.device, settings.workers)
    subjects, left_out, notices = _open_subjects(settings)
    study = Study(subjects, settings)
    tasks = [
        study.task(subject, measurement)
        for subject in subjects
        for analysis in analyses.values()
        if analysis.excuse(subject) is None
        for measurement in analysis.measurements(subject)
    ]
    measure_all(tasks, devices)

    records = []
    exhibits: list[Exhibit] = []
    for name, analysis in analyses.items():
        obstacles = {group: analysis.excuse(group.first) for group in study.groups}
        groups = [group for group, obstacle in obstacles.items() if obstacle is None]
        pairs = [p for p in study.pairs if not (analysis.excuse(p.model.first) or analysis.excuse(p.control.first))]
        rows = [Row(g, "", Estimate(), status="not_applicable", note=why) for g, why in obstacles.items() if why]
        for row in (*analysis.summarise(study, groups, pairs), *rows):
            record = row.record() | {"analysis": name, "split": settings.split}
            record["axis"] = getattr(analysis, "axis", "") if row.axis is None else row.axis
            if record["interval"] and study.is_optimistic(str(record["corpus"])):
                record["interval"] = f"{record['interval']} (optimistic: few sources)"
            records.append(record)
        exhibits += analysis.exhibits(study, groups)
    models, training = _describe_runs(study)
    runs = [subject for subject in subjects if isinstance(subject, Run)]
    return Results(_table(records), models, training, exhibits, notices + study.notices, left_out, settings, runs)


def _table(records: list[dict[str, object]]) -> pd.DataFrame:
    integers = dict.fromkeys(("step", "n_documents", "n_seeds", "layer"), "Int64")
    floats = dict.fromkeys(("x", "value", "ci_low", "ci_high", "boot_low", "boot_high"), "float64")
    return pd.DataFrame(records, columns=COLUMNS).astype(integers | floats)


def _open_subjects(settings: EvaluateSettings) -> tuple[list[Subject], dict[str, str], list[str]]:
    places = settings.run_folders
    runs, left_out = find_runs(places, settings.checkpoint, settings.allow_code) if places else ([], {})
    notices = []
    for run in runs:
        if settings.checkpoint == "last" and (warning := run.manifest.overfitting()):
            notices.append(f"{run.name}: {warning}")
        if settings.corpus is not None:
            notices += _move_to_corpus(run, settings)
    pretrained = [Pretrained(settings.pretrained, settings)] if settings.pretrained else []
    return [*runs, *pretrained], left_out, notices


def _move_to_corpus(run: Run, settings: EvaluateSettings) -> list[str]:
    """Encode the other corpus with the run's tokenizer."""
    tokenizer = run.training_corpus.folder / TOKENIZER_FILE
    run.use_corpus(open_store(settings.corpus_for(str(tokenizer)), settings.cache_dir))
    trained, now = run.training_corpus.info.settings, run.corpus.info.settings
    return [
        f"{run.name} was trained with corpus.{key}={getattr(trained, key)} but is evaluated with {getattr(now, key)}."
        for key in ("headings", "separators")
        if getattr(trained, key) != getattr(now, key)
    ]


def _describe_runs(study: Study) -> tuple[pd.DataFrame, pd.DataFrame]:
    models, curves = [], []
    for group in study.groups:
        for subject in group.subjects:
            names, d = (
                {"corpus": group.corpus, "model": group.label, "run": subject.name},
                subject.description,
            )
            models.append(
                names | {"seed": subject.seed, "step": subject.step, "scale": d.scale, "trained_on": d.trained_on}
            )
            if isinstance(subject, Run):
                try:
                    curves.append(
                        pd.read_csv(subject.folder / METRICS_FILE, usecols=["step", "train_loss", "val_loss"]).assign(
                            **names
                        )
                    )
                except (OSError, ValueError):
                    study.notify(f"{subject.name} has no readable {METRICS_FILE}, so it has no training curve.")
    return pd.DataFrame(models), pd.concat(curves) if curves else pd.DataFrame()
