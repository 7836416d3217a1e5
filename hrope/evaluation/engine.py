"""One evaluation, from top to bottom.

`evaluate` opens the models and arranges them in a `Study`. `evaluate_study` measures what is missing, has each
analysis summarise its measurements as rows, and has `verdicts.judge` give the verdicts.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

import pandas as pd

from data_modules.build.cache import open_store
from data_modules.store.encoder import TOKENIZER_FILE
from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.evaluation.analysis import BETTER, LOG_ATTENTION, NATS, Analysis, Findings, WordedQuestion
from hrope.evaluation.cost import flops_per_token
from hrope.evaluation.groups import Pair
from hrope.evaluation.measurement import Request, choose_devices, measure_all
from hrope.evaluation.plots import Palette
from hrope.evaluation.rows import COLUMNS, NOT_APPLICABLE, OTHER_TEXT, ResultRow, as_frame
from hrope.evaluation.study import Study
from hrope.evaluation.tables import joined
from hrope.evaluation.trends import TrendQuestion, slope_rows
from hrope.evaluation.tuning import is_number, tune
from hrope.evaluation.verdicts import Question, judge
from hrope.model.pretrained import Pretrained
from hrope.model.subject import Subject
from hrope.runs.folder import read_manifest
from hrope.runs.listing import run_folders
from hrope.runs.run import Run, find_runs
from hrope.stats.intervals import Estimate


@dataclass
class Results:
    """All that an evaluation has found."""

    table: pd.DataFrame  # what results.csv holds
    rows: pd.DataFrame  # the judged records of `ResultRow`, at the main checkpoint
    everything: pd.DataFrame  # also those at any other checkpoints, which get no verdicts, of a search, and of costs
    findings: list[tuple[Analysis, Findings]]
    study: Study
    settings: EvaluateSettings
    runs: list[Run]
    palette: Palette
    warnings: list[str]


def evaluate(settings: EvaluateSettings, analyses: Mapping[str, Analysis], by_default: bool = False) -> Results:
    """Evaluate the models that the settings name.

    `by_default` says that the user has named no analyses, so that those which suit none of the models are left out.
    """
    choose_devices(settings.device, settings.workers)  # refuse a missing device before any run is opened

    # Decide `checkpoint=auto`. All runs get the same rule, so that none is favoured.
    notices = []
    if settings.checkpoint == "auto":
        overfitted = _overfitted_run(settings)
        settings = settings.model_copy(update={"checkpoint": "best" if overfitted else "last"})
        if overfitted:
            notices.append(
                f"{overfitted} has overfitted, so each run is measured at its lowest validation loss. "
                "For the weights at the end of training, give checkpoint=last."
            )

    # Open the models. Under `tune=`, only the runs at each model's best value are kept.
    places = settings.run_folders
    runs, left_out = find_runs(places, settings.main_checkpoint, settings.allow_code) if places else ([], {})
    runs, searches = tune(runs, left_out, settings) if settings.tuned else (runs, [])
    for run in runs:
        _move_to_corpus(run, settings)
    subjects: list[Subject] = [*runs]
    if settings.pretrained:
        subjects.append(
            Pretrained(settings.pretrained, settings.pretrained_context, settings.corpus, settings.cache_dir)
        )

    study = Study(subjects, settings, searches)
    study.share_documents()
    if by_default:
        analyses = {name: analysis for name, analysis in analyses.items() if any(map(analysis.suits, subjects))}
    results = evaluate_study(study, analyses)
    omissions = [f"Left out {folder}: {why}" for folder, why in left_out.items()]
    return replace(results, warnings=omissions + notices + results.warnings)


def evaluate_study(
    study: Study,
    analyses: Mapping[str, Analysis],
    summary: Analysis | None = None,
    appended: pd.DataFrame | None = None,
) -> Results:
    """Measure, summarise and judge a study.

    The benchmark gives a `summary`, whose questions are asked of all the rows together, in place of each analysis's
    own questions. It also has further rows `appended` to the table.
    """
    settings = study.settings
    runs = [subject for subject in study.subjects if isinstance(subject, Run)]

    # Measure whatever is not on disk yet, at every checkpoint.
    over_steps = {name: analysis for name, analysis in analyses.items() if analysis.changes_with_training}
    other_steps = list(_at_other_checkpoints(study, runs))
    requests = list(_requests(study, analyses))
    for other in other_steps:
        requests += _requests(other, over_steps)
    measure_all(requests, choose_devices(settings.device, settings.workers))

    # Summarise the measurements as rows.
    rows = as_frame(_records(study, analyses))
    if rows.empty:
        raise HropeError("The chosen analyses gave no numbers. Choose one that does, such as analysis=loss.")
    earlier = as_frame(record for other in other_steps for record in _records(other, over_steps))
    search = as_frame(_search_records(study))
    compute = as_frame(_compute_records(study) if study.series else ())

    # Judge the rows at the main checkpoint, and give each analysis its part.
    palette = Palette({group.label: group.first.description.model for group in study.groups})

    def findings_of(name: str, analysis: Analysis, own: pd.DataFrame, questions: Sequence[Question]) -> Findings:
        lines = list(own.itertuples())
        asked = [(question, shown) for question in questions if (shown := question.shown(lines))]
        return Findings(
            own[own["baseline"] == ""],
            study,
            study.where(analysis.applies).groups,
            palette,
            name,
            analysis.title or name,
            asked,
        )

    if summary:
        measured = rows[rows["quantity"] != ""]  # a row without a quantity says why an analysis skipped a model
        rows = judge(measured, summary.asks(rows))
    findings = []
    judged = []
    for name, analysis in analyses.items():
        own = rows[rows["analysis"] == name]
        questions = [] if summary else _questions(analysis, own, settings)  # a row is judged only once
        judged.append(judge(own, questions))
        findings.append((analysis, findings_of(name, analysis, judged[-1], questions)))
    rows = pd.concat(judged)
    parts = rows, earlier, search, compute, appended  # an empty one would change the types of the columns
    everything = pd.concat([part for part in parts if part is not None and len(part)], ignore_index=True)
    if summary:
        findings.insert(0, (summary, findings_of(summary.name, summary, everything, summary.asks(rows))))

    warnings = [f"{run.name}: {text}." for run in runs for text in run.caveats()] + study.notices
    return Results(
        everything[list(COLUMNS)].copy(), rows, everything, findings, study, settings, runs, palette, warnings
    )


# Opening the models


def _overfitted_run(settings: EvaluateSettings) -> str | None:
    """The name of the first finished run that has overfitted, if any has."""
    for folder in run_folders(settings.run_folders):
        with suppress(HropeError):  # `find_runs` reports a damaged run
            manifest = read_manifest(folder)
            if manifest.status == "finished" and manifest.overfitting():
                return folder.name
    return None


def _move_to_corpus(run: Run, settings: EvaluateSettings) -> None:
    """Give a run its held-out text, without any training text. The run's tokenizer reads another `corpus=`."""
    store = run.corpus
    if settings.corpus:
        if run.task:
            raise HropeError(
                f"corpus= is for runs on text, and {run.name} was trained on a task. Leave it out of runs=."
            )
        tokenizer = run.training_corpus.folder / TOKENIZER_FILE
        store = open_store(settings.corpus.for_evaluation(str(tokenizer)), settings.cache_dir)
    run.use_corpus(store, settings.cache_dir)


def _at_other_checkpoints(study: Study, runs: list[Run]) -> Iterator[Study]:
    """The study at each further checkpoint that is asked for, with the runs that have the checkpoint."""
    asked = study.settings.checkpoint
    checkpoints = asked if isinstance(asked, tuple) else ()
    if asked == "all":
        checkpoints = tuple(sorted({step for run in runs for step in run.kept_steps}))
    seen = {(run, run.step) for run in runs}
    for checkpoint in checkpoints:
        moved = {run: run.at(checkpoint) for run in runs if isinstance(checkpoint, str) or run.has_step(checkpoint)}
        if runs and not moved:
            runs[0].at(checkpoint).step  # noqa: B018 (this raises an error that names the choices)
        if asked != "all" and len(moved) < len(runs):
            study.notify(
                f"Step {checkpoint} was not kept by {', '.join(run.name for run in runs if run not in moved)}."
            )
        new: dict[Subject, Subject] = {run: other for run, other in moved.items() if (run, other.step) not in seen}
        seen |= {(run, other.step) for run, other in moved.items()}
        if new:
            yield study.with_subjects(new)


# From measurements to rows


def _requests(study: Study, analyses: Mapping[str, Analysis]) -> Iterator[Request]:
    for analysis in analyses.values():
        for group in study.where(analysis.applies).groups:
            for subject in group.subjects:
                for measurement in analysis.measurements(subject):
                    yield study.request(subject, measurement)


def _records(study: Study, analyses: Mapping[str, Analysis]) -> Iterator[dict[str, object]]:
    """Each analysis's rows, contrasts and slopes, and a row with the reason for each model that the analysis skips."""
    for name, analysis in analyses.items():
        rows = list(analysis.summarise(study.where(analysis.applies)))
        compared = [row for row in rows if analysis.compares(row.quantity)]
        rows += _contrasts(study, analysis, compared)
        for series in study.series:
            rows += slope_rows(series, compared)
        for group in study.groups:
            if why := analysis.obstacle(group.first):
                rows.append(ResultRow(group, "", Estimate()).withheld(NOT_APPLICABLE(why)))
        for row in rows:
            unit = analysis.unit_of(row.quantity)
            at = "" if row.x is None else analysis.x_title.format(row.x)
            margin = analysis.margin_of(row.quantity, study.settings.margin) if len(row.groups) > 1 else 0
            if row.quantity.endswith("_slope"):
                measure = next(series.measure for series in study.series if series.about == row.about)
                unit = joined(", ", unit, f"per doubling of {measure}")
                margin = 0
            yield row.record(study) | {
                "analysis": name,
                "split": study.settings.split,
                "axis": getattr(analysis, "axis", "") if row.axis is None else row.axis,
                "unit": unit,
                # For the verdict.
                "margin": margin,
                "p_beyond": row.estimate.p_beyond(margin),
                # For the report.
                "title": f"{analysis.title_of(row.quantity)} {at}".strip(),
                "is_titled": row.quantity.removesuffix("_gap") in analysis.titles,
                "x_title": at,
                "stands_alone": row.x is None or bool(at),  # as opposed to the point of a curve
                "signed": len(row.groups) > 1 or unit == LOG_ATTENTION or "_minus_" in row.quantity,
            }


def _contrasts(study: Study, analysis: Analysis, rows: list[ResultRow]) -> list[ResultRow]:
    """Under `compare=`, each variant's pooled rows less its baseline's, as `<quantity>_contrast`."""
    compared = {}
    for row in rows:
        stands_alone = row.x is None or analysis.x_title
        if not row.single and stands_alone and row.status != "not_applicable":
            model, *controls = row.groups
            compared[model.key, row.quantity, row.x, *(control.first.description.role for control in controls)] = row

    contrasts = []
    for comparison in study.comparisons:
        for (key, *what), variant in compared.items():
            baseline = compared.get((comparison.baseline, *what))
            if key != comparison.variant or not baseline:
                continue
            seeds = variant.groups[0].seeds & baseline.groups[0].seeds
            if not seeds:
                continue
            arms = [group.at_seeds(seeds) for group in variant.groups + baseline.groups]
            row = analysis.contrast(study, variant, baseline, arms)
            mismatches = comparison.mismatches
            flags = list(row.flags)
            control = ""
            # The contrast of a gap inherits what is amiss in either gap.
            if isinstance(variant.about, Pair) and isinstance(baseline.about, Pair):
                mismatches += variant.about.mismatches + baseline.about.mismatches
                flags += dict.fromkeys(flag for flag in variant.flags + baseline.flags if flag.is_caveat)
                control = study.labels(arms[1].first.description.model)
            if arms[0].corpus != arms[-1].corpus:
                flags.append(OTHER_TEXT)
            contrasts.append(
                replace(
                    row,
                    about=Pair(arms[0], arms[1], tuple(dict.fromkeys(mismatches))),
                    quantity=f"{variant.quantity}_contrast",
                    flags=tuple(flags),
                    comparison=comparison._replace(control=control),
                    baseline_value=baseline.estimate.value,
                    arms=tuple(arms),
                )
            )
    return contrasts


def _questions(analysis: Analysis, rows: pd.DataFrame, settings: EvaluateSettings) -> list[Question]:
    """Under `compare=` or `trend=`, a question about each main quantity; and then the analysis's own questions."""
    questions: list[Question] = []
    for quantity in dict.fromkeys([*analysis.main_quantities(rows), *BETTER]):
        title = analysis.title_of(quantity)
        name = re.escape(quantity)
        if quantity in BETTER:
            text = f"Is the {title} better than the baseline's?"
            questions.append(WordedQuestion(text, f"{name}_contrast", BETTER[quantity]))
        else:
            text = f"Does {', '.join(settings.compared)} change the {title}?"
            questions.append(Question(text, f"{name}_contrast", "either side"))
        for gap in (quantity, f"{quantity}_gap"):
            text = f"Does the {analysis.title_of(gap)} grow with {', '.join(settings.trended)}?"
            questions.append(TrendQuestion(text, re.escape(f"{gap}_slope"), "above"))
    return [*dict.fromkeys(questions), *analysis.asks(rows)]


def _compute_records(study: Study) -> Iterator[dict[str, object]]:
    """The FLOPs that training took up to the measured weights. Those of the encoding are counted by running it."""
    for group in study.groups:
        run = group.first
        if isinstance(run, Run):
            model = run.settings.model
            tokens = fmean(each.step or 0 for each in group.subjects) * run.settings.batch_size * model.context
            flops = tokens * flops_per_token(model, run.training_corpus.info.vocab_size)
            names = {"analysis": "cost", "corpus": group.corpus, "model": group.label, "quantity": "flops"}
            yield names | {"value": flops, "status": "ok", "unit": "FLOPs"}


def _search_records(study: Study) -> Iterator[dict[str, object]]:
    """Under `tune=`, a record of each model's validation loss at each value, and one more for the best value."""
    for search in study.searches:
        for candidate in search.candidates:
            value, *others = candidate.values.values()
            status = search.status(candidate)
            record = {
                "analysis": "tune",
                "corpus": search.corpus,
                "model": search.model,
                "quantity": "validation_loss",
                "x": value if is_number(value) and not others else None,
                "value": search.loss(candidate) if status == "ok" else None,
                "n_seeds": len(search.seeds) if candidate.losses else None,
                "status": status,
                "split": "validation",
                "variant": candidate.name,
                "unit": NATS,
            }
            yield record
            if candidate is search.best:
                yield record | {"quantity": "best_validation_loss", "note": "; ".join(search.caveats())}
