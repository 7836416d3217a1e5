"""One evaluation: open the subjects, measure what is missing, and gather the results."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from data_modules.build.cache import open_store
from data_modules.store.encoder import TOKENIZER_FILE
from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.evaluation.analysis import LOG_ATTENTION, NATS, Analysis
from hrope.evaluation.contrasts import contrast_rows
from hrope.evaluation.findings import Findings
from hrope.evaluation.held_out import share_documents
from hrope.evaluation.measurement import Task
from hrope.evaluation.plots import Palette
from hrope.evaluation.rows import BLANK, COLUMNS, NOT_APPLICABLE, ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.tuning import tune
from hrope.evaluation.verdicts import Question, judge
from hrope.evaluation.workers import choose_devices, measure_all
from hrope.model.subject import Subject
from hrope.pretrained.model import Pretrained
from hrope.runs.discovery import find_runs
from hrope.runs.listing import run_folders
from hrope.runs.manifest import METRICS_FILE, read_manifest
from hrope.runs.run import Run
from hrope.stats.intervals import Estimate


@dataclass(frozen=True)
class Results:
    """All that an evaluation has found."""

    rows: pd.DataFrame  # the records of `ResultRow`, at the main checkpoint
    earlier: pd.DataFrame  # those at any other checkpoints
    findings: list[tuple[Analysis, Findings]]
    study: Study
    training: pd.DataFrame  # every run's metrics.csv, with its corpus, model and run
    runs: list[Run]
    palette: Palette
    notices: list[str]
    left_out: dict[str, str]  # by folder, the reason
    settings: EvaluateSettings

    @property
    def every_step(self) -> pd.DataFrame:
        return pd.concat([self.rows, self.earlier], ignore_index=True) if len(self.earlier) else self.rows

    @property
    def search(self) -> pd.DataFrame:
        """Under `tune=`, the rows of results.csv for each model's validation loss at each value."""
        return search_rows(self.study)

    @property
    def table(self) -> pd.DataFrame:
        """What results.csv holds."""
        table = self.every_step[list(COLUMNS)].copy()
        return pd.concat([table, self.search], ignore_index=True) if self.study.searches else table

    @property
    def warnings(self) -> list[str]:
        return [*(f"Left out {folder}: {why}" for folder, why in self.left_out.items()), *self.notices]


def evaluate(settings: EvaluateSettings, analyses: Mapping[str, Analysis], by_default: bool = False) -> Results:
    """`by_default`: the user has named no analyses, so those that suit none of the models are left out."""
    devices = choose_devices(settings.device, settings.workers)
    settings, notices = _with_checkpoint(settings)
    places, text = settings.run_folders, (settings.pretrained_context, settings.corpus, settings.cache_dir)
    runs, left_out = find_runs(places, settings.main_checkpoint, settings.allow_code) if places else ([], {})
    runs, searches = tune(runs, left_out, settings) if settings.tuned else (runs, [])
    for run in runs:
        _move_to_corpus(run, settings)
    pretrained = [Pretrained(settings.pretrained, *text)] if settings.pretrained else []
    study = Study([*runs, *pretrained], settings, searches)
    if by_default:
        analyses = {name: each for name, each in analyses.items() if any(each.suits(g.first) for g in study.groups)}
    study.notices += share_documents(study.groups, settings.split)
    over_steps = {name: analysis for name, analysis in analyses.items() if analysis.changes_with_training}
    earlier = list(_at_other_checkpoints(study, runs))
    measure_all([*_tasks(study, analyses), *(task for s in earlier for task in _tasks(s, over_steps))], devices)

    rows = _frame(_records(study, analyses))
    if rows.empty:
        raise HropeError("The chosen analyses gave no numbers. Choose one that does, such as analysis=loss.")
    palette = Palette({group.label: group.first.description.model for group in study.groups})
    findings, judged = [], []
    for name, analysis in analyses.items():
        own = rows[rows["analysis"] == name]
        questions = _questions(analysis, own, settings.compared)
        judged.append(own := judge(own, questions))
        plain, groups = own["baseline"] == "", study.where(analysis.applies).groups
        lines = list(own[own["run"] == ""].itertuples())
        asked = [(question, shown) for question in questions if (shown := question.shown(lines))]
        findings.append((analysis, Findings(own[plain], study, groups, palette, name, asked)))
    rows = pd.concat(judged)
    earlier_rows = _frame(record for other in earlier for record in _records(other, over_steps))
    training = _training_curves(study)
    notices += [f"{run.name}: {caveat}." for run in runs for caveat in run.caveats()] + study.notices
    return Results(rows, earlier_rows, findings, study, training, runs, palette, notices, left_out, settings)


def _with_checkpoint(settings: EvaluateSettings) -> tuple[EvaluateSettings, list[str]]:
    """Decide `checkpoint=auto`, and give any notice of that. All runs get the same rule, so that none is favoured."""
    if settings.checkpoint != "auto":
        return settings, []
    for folder in run_folders(settings.run_folders):
        with suppress(HropeError):  # `find_runs` reports a damaged run
            manifest = read_manifest(folder)
            if manifest.status == "finished" and manifest.overfitting():
                return settings.model_copy(update={"checkpoint": "best"}), [
                    f"{folder.name} has overfitted, so each run is measured at its lowest validation loss. "
                    "For the weights at the end of training, give checkpoint=last."
                ]
    return settings.model_copy(update={"checkpoint": "last"}), []


def measured_rows(study: Study, analyses: Mapping[str, Analysis], devices: list[str]) -> pd.DataFrame:
    """Measure what is missing, and return the analyses' rows without verdicts, for a caller with its own questions."""
    measure_all(list(_tasks(study, analyses)), devices)
    return _frame(_records(study, analyses))


def search_rows(study: Study) -> pd.DataFrame:
    return _frame(_search_records(study))


def _tasks(study: Study, analyses: Mapping[str, Analysis]) -> Iterator[Task]:
    for analysis in analyses.values():
        for subject in (subject for group in study.where(analysis.applies).groups for subject in group.subjects):
            yield from (study.task(subject, measurement) for measurement in analysis.measurements(subject))


def _records(study: Study, analyses: Mapping[str, Analysis]) -> Iterator[dict[str, object]]:
    for name, analysis in analyses.items():
        own = study.where(analysis.applies)
        old = (own.groups, own.pairs) if "pairs" in inspect.signature(analysis.summarise).parameters else ()  # FORWARD
        rows = list(analysis.summarise(own, *old))
        skipped = [
            ResultRow(group, "", Estimate(), status="not_applicable", flags=(NOT_APPLICABLE(why),))
            for group in study.groups
            if (why := analysis.obstacle(group.first))
        ]
        for row in (*rows, *contrast_rows(study, analysis, rows), *skipped):
            axis = getattr(analysis, "axis", "") if row.axis is None else row.axis
            unit, plain = analysis.unit_of(row.quantity), row.quantity.removesuffix("_gap")
            at = analysis.x_title.format(row.x) if row.x is not None else ""
            yield row.record(study) | {
                **{"analysis": name, "split": study.settings.split, "axis": axis, "unit": unit},
                **{"title": f"{analysis.title_of(row.quantity)} {at}".strip(), "is_titled": plain in analysis.titles},
                **{"at": at, "stands_alone": row.x is None or bool(at)},
                "signed": len(row.groups) > 1 or unit == LOG_ATTENTION or "_minus_" in row.quantity,
            }


def _search_records(study: Study) -> Iterator[dict[str, object]]:
    for search, trial in ((each, trial) for each in study.searches for trial in each.trials):
        (value, *others), status = trial.values.values(), search.status(trial)
        record = BLANK | {
            **{"analysis": "tune", "corpus": search.corpus, "model": search.model, "split": "validation", "unit": NATS},
            **{"variant": trial.name, "x": value if type(value) in (int, float) and not others else math.nan},
            **{"value": search.loss(trial) if status == "ok" else math.nan, "status": status},
            "n_seeds": len(search.seeds) if trial.losses else None,
        }
        yield record | {"quantity": "validation_loss"}
        if trial is search.best:
            yield record | {"quantity": "best_validation_loss", "note": "; ".join(search.caveats())}


def _questions(analysis: Analysis, rows: pd.DataFrame, compared: tuple[str, ...]) -> list[Question]:
    """Under `compare=` a question about each of an analysis's main quantities, and then its own questions."""
    contrasts = [
        Question(
            f"Does {', '.join(compared)} change the {analysis.title_of(q)}?", re.escape(f"{q}_contrast"), "either side"
        )
        for q in (analysis.main_quantities(rows) if compared else ())
    ]
    return [*contrasts, *analysis.asks(rows)]


def _frame(records: Iterable[dict[str, object]]) -> pd.DataFrame:
    integers = dict.fromkeys(("step", "n_documents", "n_seeds", "layer"), "Int64")
    floats = dict.fromkeys(("x", "value", "ci_low", "ci_high", "boot_low", "boot_high"), "float64")
    listed = list(records)
    return pd.DataFrame(listed, columns=None if listed else COLUMNS).astype(integers | floats)


def _at_other_checkpoints(study: Study, runs: list[Run]) -> Iterator[Study]:
    """The study at each further checkpoint that is asked for, with the runs that have it."""
    asked = study.settings.checkpoint
    everything = sorted({step for run in runs for step in run.kept_steps}) if asked == "all" else ()
    seen = {(run, run.step) for run in runs}
    for checkpoint in asked if isinstance(asked, tuple) else everything:
        moved = {run: run.at(checkpoint) for run in runs if isinstance(checkpoint, str) or run.has_step(checkpoint)}
        if runs and not moved:
            runs[0].at(checkpoint).step  # noqa: B018 (it raises, and names the choices)
        if lacking := [run.name for run in runs if run not in moved and asked != "all"]:
            study.notify(f"Step {checkpoint} was not kept by {', '.join(lacking)}.")
        new: dict[Subject, Subject] = {run: other for run, other in moved.items() if (run, other.step) not in seen}
        seen |= {(run, other.step) for run, other in moved.items()}
        if new:
            yield study.with_subjects(new)


def _move_to_corpus(run: Run, settings: EvaluateSettings) -> None:
    """Measure a run on the corpus that is asked for, if any, under its own tokenizer and without its training text."""
    store = run.corpus
    if settings.corpus is not None and run.task:
        raise HropeError(f"corpus= is for runs on text, and {run.name} was trained on a task. Leave it out of runs=.")
    if settings.corpus is not None:
        tokenizer = run.training_corpus.folder / TOKENIZER_FILE
        store = open_store(settings.corpus.for_evaluation(str(tokenizer)), settings.cache_dir)
    run.use_corpus(store, settings.cache_dir)


def _training_curves(study: Study) -> pd.DataFrame:
    curves = []
    for group, run in ((g, s) for g in study.groups for s in g.subjects if isinstance(s, Run)):
        try:
            metrics = pd.read_csv(run.folder / METRICS_FILE, usecols=["step", "train_loss", "val_loss"])
            curves.append(metrics.assign(corpus=group.corpus, model=group.label, run=run.name))
        except (OSError, ValueError):
            study.notify(f"{run.name} has no readable {METRICS_FILE}, so it has no training curve.")
    return pd.concat(curves) if curves else pd.DataFrame()
