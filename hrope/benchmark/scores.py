"""From a benchmark's runs to its results. The engine measures and judges them, and the report writes the files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from hrope.analyses import choose_analyses
from hrope.analyses.length import Length
from hrope.benchmark.plan import Entry
from hrope.benchmark.summary import Benchmark, wins
from hrope.benchmark.timing import apart, speeds
from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.evaluation.cost import parameter_count
from hrope.evaluation.engine import Results, evaluate_study
from hrope.evaluation.groups import Group, form_pairs
from hrope.evaluation.rows import ResultRow, as_frame, caveat
from hrope.evaluation.study import Study
from hrope.runs.folder import read_manifest
from hrope.runs.run import Run, find_runs

SCALED = caveat("scaled", "beyond the training length, validation chose the {}")
_DOCUMENTS_FOR_THE_SCALING = 24


class LengthAtItsBest(Length):
    """`length`, and as `best_loss_beyond` each model's loss under the scaling of positions that suits it best."""

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        rows = list(super().summarise(study))
        yield from rows
        pooled: dict[tuple[str, str], ResultRow] = {}
        for group in study.groups:
            quantity = self._best_way(study, group)
            for row in rows:
                if row.quantity == quantity and row.groups[0].key == group.key:
                    flags = row.flags if quantity == "loss_beyond" else (*row.flags, SCALED(self.title_of(quantity)))
                    row = replace(row, quantity="best_loss_beyond", flags=flags)
                    pooled.setdefault(group.key, row)  # a group's row comes before those of its runs
                    yield row
        for pair in study.pairs:
            model, control = pooled[pair.model.key], pooled[pair.control.key]
            gap = self.contrast(study, model, control, [pair.model, pair.control])
            gap = replace(gap, about=pair, quantity="best_loss_beyond_gap")
            faulty = [row for row in (model, control) if row.status == "not_applicable"]
            yield gap.withheld(faulty[0].flags[0]) if faulty else gap

    def _best_way(self, study: Study, group: Group) -> str:
        """The quantity with the lowest loss on some validation documents, for the group's first seed."""
        sample = {"split": "validation", "max_documents": _DOCUMENTS_FOR_THE_SCALING, "workers": 1}
        validation = Study([group.first], study.settings.model_copy(update=sample))
        rows = evaluate_study(validation, {self.name: Length(factor=self.factor)}).rows
        losses = rows[rows["quantity"].str.startswith("loss_beyond")].set_index("quantity")["value"].dropna()
        return losses.idxmin() if len(losses) else "loss_beyond"


def needed_controls(entries: list[Entry], settings: EvaluateSettings) -> list[Entry]:
    """The entries that can explain a win, on each task or corpus where an encoding is better than the baseline.

    For an encoding that reads boundaries, that is its random-label control. For any other, it is its twin.
    """
    on_trial = [entry for entry in entries if not entry.arm.is_control]
    if not any(entry.arm.control or not entry.arm.built_in for entry in on_trial):
        return []
    by_name = {(entry.arm.name, entry.corpus): entry for entry in entries}
    needed = {}
    for row in wins(score(on_trial, settings).rows).itertuples():
        winner = by_name[row.model, row.corpus]
        if control := by_name.get((winner.arm.control, row.corpus)) or winner.twin(by_name[row.control, row.corpus]):
            needed[control.arm.name, control.corpus] = control
    return [control for control in needed.values() if control.arm.is_control]  # any other is on trial already


def score(entries: list[Entry], settings: EvaluateSettings, timed: Sequence[Entry] = ()) -> Results:
    """Measure and judge the runs of some entries. The `timed` entries give each arm's parameters and speed."""
    analyses = choose_analyses(settings.analysis) | {"length": LengthAtItsBest()}
    summary = Benchmark(entries=entries)
    appended = as_frame([*map(_setting_record, entries), *_cost_records(list(timed))])
    results = evaluate_study(_study(entries, settings), analyses, summary, appended)
    ranks = as_frame(summary.rank_records(results.rows))
    return replace(results, table=pd.concat([results.table, ranks], ignore_index=True))


def _study(entries: list[Entry], settings: EvaluateSettings) -> Study:
    """The runs of the fresh seeds under the names of their arms, whatever else lies in their folder."""
    study = Study([run for entry in entries for run in _fresh_runs(entry, entries, settings)], settings)
    # An arm keeps its name on every task and corpus, although its scale differs between them.
    study.groups = [
        replace(group, corpus=entries[0].labels(group.corpus), label=group.first.description.model)
        for group in study.groups
    ]
    # The arms share the model's shape, so whatever else differs in the model is the encoding on trial.
    study.pairs = [
        replace(pair, mismatches=tuple(key for key in pair.mismatches if not key.startswith("model.")))
        for pair in form_pairs(study.groups)[0]
    ]
    if not study.groups:
        raise HropeError("Every run has diverged. Try lower learning rates, as in optim.lr=0.0001,0.0003,0.001.")
    study.searches = [entry.search for entry in entries if entry.search_jobs]
    study.notices = []  # these were about the earlier names and pairs, and the table has the caveats
    return study


def _fresh_runs(entry: Entry, entries: list[Entry], settings: EvaluateSettings) -> list[Run]:
    diverged = _diverged_seeds(entry)
    folders = [str(job.folder) for job in entry.fresh_jobs if job.settings.seed not in diverged]
    if not folders:
        return []
    runs, left_out = find_runs(folders, "last", allow_code=True)
    for folder, why in left_out.items():
        raise HropeError(f"{folder} cannot be measured. {why} If you delete that folder, it is trained again.")
    name = entry.arm.name
    opponents = {entries[0].arm.name, entry.arm.control, *(twin.arm.name for twin in entries if twin.twin_of == name)}
    controls = () if entry.twin_of else tuple(sorted(opponents - {"", name}))
    for run in runs:
        run.description = replace(run.description, model=name, role=name, controls=controls, tuned=tuple(entry.chosen))
        run.use_corpus(run.corpus, settings.cache_dir)
    return runs


def _diverged_seeds(entry: Entry) -> list[int]:
    return [job.settings.seed for job in entry.fresh_jobs if read_manifest(job.folder).has_diverged]


def _setting_record(entry: Entry) -> dict[str, Any]:
    """The row of results.csv that has the values at which an entry's fresh seeds were trained."""
    notes = []
    if entry.search_jobs:
        notes += [f"{key} is the {end} that was tried" for key, end in entry.search.edges.items()]
    elif not entry.twin_of:
        notes.append("from the leaderboard")
    if diverged := _diverged_seeds(entry):
        notes.append(f"the seeds {diverged} diverged, and are left out")
    record = {"analysis": "benchmark", "corpus": entry.corpus, "model": entry.arm.name, "quantity": "setting"}
    return record | {"variant": json.dumps(entry.chosen), "note": "; ".join(notes), "status": "ok"}


def _cost_records(entries: list[Entry]) -> Iterator[dict[str, Any]]:
    """The rows of results.csv with each arm's parameters and speed. They need no run, so a diverged arm has them."""
    for entry, speed in zip(entries, apart(speeds, entries) if entries else [], strict=True):
        job = entry.first_job
        parameters = parameter_count(job.settings.model, job.store.info.vocab_size)
        record: dict[str, Any] = {"analysis": "cost", "corpus": entry.corpus, "model": entry.arm.name, "status": "ok"}
        yield record | {"quantity": "parameters", "value": parameters}
        if entry is not entries[0]:
            record |= {"ci_low": speed.low, "ci_high": speed.high, "interval": "timed rounds"}
        yield record | {"quantity": "speed", "value": speed.value, "unit": "steps a second over the baseline's"}
