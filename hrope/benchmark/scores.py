"""Measure a benchmark's runs, and judge each arm against RoPE and against its control."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from hrope.analyses import choose_analyses
from hrope.benchmark.plan import BASELINE, TUNED, Entry
from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.evaluation.engine import measured_rows, search_rows
from hrope.evaluation.groups import form_pairs
from hrope.evaluation.rows import BLANK, COLUMNS, OF_THE_SEARCH
from hrope.evaluation.study import Study
from hrope.evaluation.tables import sentence
from hrope.evaluation.tuning import tune
from hrope.evaluation.verdicts import CORRECTED, Question, judge
from hrope.evaluation.workers import choose_devices
from hrope.model.cost import parameter_count
from hrope.runs.discovery import find_runs
from hrope.runs.manifest import read_manifest
from hrope.stats.intervals import Estimate
from hrope.training.options import TrainerOptions

SCORES = {  # the quantities of results.csv that are judged, with their titles
    "mean_accuracy": "Accuracy on {}",
    "loss": "Loss on {}",
    "loss_beyond": "Loss on {} beyond the training length",
}
# Each question is one family for Holm's correction, over all its arms and scores.
AGAINST_ROPE, AGAINST_CONTROL, CONTROL_AGAINST_ROPE = QUESTIONS = tuple(
    Question(text, f"({'|'.join(SCORES)})_gap", "below", opposite="mean_accuracy_gap")
    for text in (
        "Is the encoding better than RoPE?",
        "Is the encoding better than its random-label control?",
        "Is the random-label control better than RoPE?",
    )
)


def score(entries: list[Entry], speeds: Mapping[Entry, Estimate]) -> tuple[pd.DataFrame, list[str]]:
    """Return what results.csv holds, and the caveats that belong below the table."""
    study, controls = _study(entries), {entry.arm.name for entry in entries if entry.arm.is_control}
    analyses = choose_analyses({"task": {}, "loss": {}, "length": {}})
    rows = measured_rows(study, analyses, choose_devices(study.settings.device, None)).query("quantity != ''")
    of_control, against_rope = rows["model"].isin(controls), rows["control"] == BASELINE
    families = against_rope & ~of_control, ~against_rope, against_rope & of_control
    rows = pd.concat(judge(rows[own], [question]) for own, question in zip(families, QUESTIONS, strict=True))
    parts = rows.sort_index()[list(COLUMNS)], search_rows(study), pd.DataFrame(_cost_records(speeds))
    return pd.concat(parts, ignore_index=True).astype(parts[0].dtypes), list(_caveats(rows, study))


def _study(entries: list[Entry]) -> Study:
    """The benchmark's own runs under the names of their arms, whatever else lies in their folder."""
    arms = {job.folder.resolve(): entry.arm for entry in entries for job in (*entry.search, *entry.fresh())}
    trained = entries[0].settings
    device = TrainerOptions.of(trained).accelerator
    # The verdicts rest on the jackknife. The bootstrap over documents alone would only take minutes.
    settings = EvaluateSettings(
        checkpoint="last", tune=TUNED, device=device, cache_dir=trained.cache_dir, bootstrap_draws=0
    )
    usable, left_out = find_runs(list(map(str, arms)), "last", allow_code=True)
    for folder, why in left_out.items():
        if not read_manifest(Path(folder)).has_diverged:
            raise HropeError(f"{folder} cannot be measured. {why} If you delete that folder, it is trained again.")
    runs, searches = tune(usable, left_out, settings)
    for run in runs:
        arm = arms[run.folder.resolve()]
        controls = tuple(name for name in (BASELINE, arm.control) if name not in ("", arm.name))
        run.description = replace(run.description, model=arm.name, role=arm.name, controls=controls)
        run.use_corpus(run.corpus, settings.cache_dir)
    study = Study(list(runs), settings, searches)
    for search in searches:
        search.model = arms[search.trials[0].folders[0].resolve()].name
    study.groups = [replace(group, label=group.first.description.model) for group in study.groups]
    # The arms share the model's shape, so whatever else differs in the model is the encoding on trial.
    study.pairs = [
        replace(pair, mismatches=tuple(key for key in pair.mismatches if not key.startswith("model.")))
        for pair in form_pairs(study.groups)[0]
    ]
    return study


def _cost_records(speeds: Mapping[Entry, Estimate]) -> Iterator[dict[str, object]]:
    for entry, speed in speeds.items():
        job = entry.search[0]
        record = BLANK | {"analysis": "cost", "corpus": entry.corpus, "model": entry.arm.name, "status": "ok"}
        yield record | {
            "quantity": "parameters",
            "value": parameter_count(job.settings.model, job.store.info.vocab_size),
        }
        interval = {"ci_low": speed.low, "ci_high": speed.high, "interval": "timed rounds"}
        record |= interval if entry.arm.name != BASELINE else {}
        yield record | {"quantity": "speed", "value": speed.value, "unit": "steps a second over RoPE's"}


def _caveats(rows: pd.DataFrame, study: Study) -> Iterator[str]:
    """Each caveat once, with where it holds. The table itself marks the edge of the grid and the correction."""
    places: dict[str, dict[str, None]] = {}
    is_score = rows["quantity"].str.removesuffix("_gap").isin(SCORES) & rows["x"].isna()
    for row in rows[is_score & (rows["run"] == "")].itertuples():
        flags = (flag for flag in row.flags if flag not in (OF_THE_SEARCH, CORRECTED))
        said = [str(flag) for flag in flags if flag.is_caveat or row.status != "ok"]
        for caveat in said + [f"the interval covers {row.interval}"] * bool(row.interval_caveat):
            places.setdefault(caveat, {})[f"{row.model} on {row.corpus}"] = None
    yield from (sentence(f"{caveat} ({'; '.join(where)})") for caveat, where in places.items())
    yield from map(sentence, dict.fromkeys(caveat for s in study.searches for caveat in s.caveats(of_edges=False)))
