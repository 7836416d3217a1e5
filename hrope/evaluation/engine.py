"""One evaluation: open the subjects, measure what is missing, and gather the results."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from data_modules.build.cache import open_store
from data_modules.settings import CorpusSettings
from data_modules.store.encoder import TOKENIZER_FILE
from hrope.config import EvaluateSettings
from hrope.evaluation.analysis import Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.plots import Palette
from hrope.evaluation.rows import COLUMNS, NOT_APPLICABLE, ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.workers import choose_devices, measure_all
from hrope.model.subject import Subject
from hrope.pretrained.model import Pretrained
from hrope.runs.discovery import find_runs
from hrope.runs.manifest import METRICS_FILE
from hrope.runs.run import Run
from hrope.stats.intervals import Estimate


@dataclass(frozen=True)
class Results:
    """All that an evaluation has found."""

    rows: pd.DataFrame  # the records of `ResultRow`
    findings: list[tuple[Analysis, Findings]]
    models: pd.DataFrame  # a row per run: corpus, model, run, seed, step, scale, trained_on
    training: pd.DataFrame  # every run's metrics.csv, with its corpus, model and run
    runs: list[Run]
    palette: Palette
    notices: list[str]
    left_out: dict[str, str]  # by folder, the reason
    settings: EvaluateSettings

    @property
    def table(self) -> pd.DataFrame:
        """What results.csv holds."""
        return self.rows[list(COLUMNS)].copy()

    def warn(self) -> None:
        for message in (*(f"Left out {folder}: {why}" for folder, why in self.left_out.items()), *self.notices):
            logging.getLogger("hrope").warning("%s", message)


def evaluate(settings: EvaluateSettings, analyses: Mapping[str, Analysis]) -> Results:
    devices = choose_devices(settings.device, settings.workers)
    subjects, left_out, notices = _open_subjects(settings)
    study = Study(subjects, settings)
    tasks = [
        study.task(subject, measurement)
        for subject in subjects
        for analysis in analyses.values()
        if analysis.why_not_applicable(subject) is None
        for measurement in analysis.measurements(subject)
    ]
    measure_all(tasks, devices)

    records, groups = [], {}
    for name, analysis in analyses.items():
        reasons = {group: analysis.why_not_applicable(group.first) for group in study.groups}
        groups[name] = [group for group, why in reasons.items() if why is None]
        pairs = [p for p in study.pairs if not any(analysis.why_not_applicable(g.first) for g in (p.model, p.control))]
        skipped = [
            ResultRow(group, "", Estimate(), status="not_applicable", flags=(NOT_APPLICABLE(why),))
            for group, why in reasons.items()
            if why
        ]
        for row in (*analysis.summarise(study, groups[name], pairs), *skipped):
            axis = getattr(analysis, "axis", "") if row.axis is None else row.axis
            records.append(row.record(study) | {"analysis": name, "split": settings.split, "axis": axis})

    integers = dict.fromkeys(("step", "n_documents", "n_seeds", "layer"), "Int64")
    floats = dict.fromkeys(("x", "value", "ci_low", "ci_high", "boot_low", "boot_high"), "float64")
    rows = pd.DataFrame(records, columns=None if records else COLUMNS).astype(integers | floats)
    palette = Palette({group.label: group.first.description.model for group in study.groups})
    findings = [(a, Findings(rows[rows["analysis"] == n], study, groups[n], palette)) for n, a in analyses.items()]
    models, training = _describe_runs(study)
    runs = [subject for subject in subjects if isinstance(subject, Run)]
    return Results(rows, findings, models, training, runs, palette, notices + study.notices, left_out, settings)


def _open_subjects(settings: EvaluateSettings) -> tuple[list[Subject], dict[str, str], list[str]]:
    places = settings.run_folders
    runs, left_out = find_runs(places, settings.checkpoint, settings.allow_code) if places else ([], {})
    notices = []
    for run in runs:
        if settings.checkpoint == "last" and (warning := run.manifest.overfitting()):
            notices.append(f"{run.name}: {warning}")
        if settings.corpus is not None:
            notices += _move_to_corpus(run, settings.corpus, settings.cache_dir)
    text = settings.pretrained_context, settings.corpus, settings.cache_dir
    pretrained = [Pretrained(settings.pretrained, *text)] if settings.pretrained else []
    return [*runs, *pretrained], left_out, notices


def _move_to_corpus(run: Run, corpus: CorpusSettings, cache_dir: str | None) -> list[str]:
    """Encode another corpus with the run's tokenizer, and give a notice for each way in which it is cut otherwise."""
    tokenizer = run.training_corpus.folder / TOKENIZER_FILE
    run.use_corpus(open_store(corpus.for_evaluation(str(tokenizer)), cache_dir))
    trained, now = run.training_corpus.info.settings, run.corpus.info.settings
    return [
        f"{run.name} was trained with corpus.{key}={getattr(trained, key)} but is evaluated with {getattr(now, key)}."
        for key in ("headings", "separators")
        if getattr(trained, key) != getattr(now, key)
    ]


def _describe_runs(study: Study) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A line about each model, and the loss curves of those that we trained."""
    models, curves = [], []
    for group, subject in ((g, s) for g in study.groups for s in g.subjects):
        names, d = {"corpus": group.corpus, "model": group.label, "run": subject.name}, subject.description
        models.append(
            names | {"seed": subject.seed, "step": subject.step, "scale": d.scale, "trained_on": d.trained_on}
        )
        if isinstance(subject, Run):
            try:
                metrics = pd.read_csv(subject.folder / METRICS_FILE, usecols=["step", "train_loss", "val_loss"])
                curves.append(metrics.assign(**names))
            except (OSError, ValueError):
                study.notify(f"{subject.name} has no readable {METRICS_FILE}, so it has no training curve.")
    return pd.DataFrame(models), pd.concat(curves) if curves else pd.DataFrame()
