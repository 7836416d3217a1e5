"""Over five corpora or more: which statistic of the text predicts the gap, and each of the depth's two parts?"""

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hrope.analyses.well.flags import GRAFT, control_flags, is_graft
from hrope.analyses.well.within import WithinFit
from hrope.evaluation.findings import Answer, Findings, answer
from hrope.evaluation.groups import Pair, across, partition
from hrope.evaluation.plots import ReportFigure, panels, wrap
from hrope.evaluation.rows import Flag, ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, TableLine, number, tabulate
from hrope.stats.intervals import LEVEL, Estimate
from hrope.stats.ranks import left_out_errors, rank_test

FEWEST_CORPORA = 5
OUTCOMES = {"gap": "gap in depth", "text": "text's part", "coordinate": "coordinate's part"}
NOT_RANKED = Flag("not_ranked", "some corpus has no value, or all have the same")
LEFT_OUT = Flag("left_out", "without {}, where it could not be measured", is_caveat=True)
_MEASURES = {"rho": "rank correlation", "p": "corrected p", "error": "error, left out"}


def rows(
    study: Study, pairs: list[Pair], fit: WithinFit, statistics: Mapping[str, Mapping[str, float]]
) -> Iterator[ResultRow]:
    """For each model and control that enough corpora have. `statistics` are by corpus and name."""
    for family in partition(pairs, lambda pair: (pair.model.label, pair.control.label)):
        if len(family) < FEWEST_CORPORA:
            continue
        outcomes = {pair: _outcomes(study, pair, fit) for pair in family}
        for name in OUTCOMES:
            if name == "gap" and is_graft(family[0]):
                yield from (
                    ResultRow(p, "atlas_gap", Estimate(), status="not_applicable", flags=(GRAFT,)) for p in family
                )
                continue
            found = {pair: own[name] for pair, own in outcomes.items()}
            yield from (ResultRow(pair, f"atlas_{name}", estimate) for pair, estimate in found.items())
            yield from _against_statistics(name, found, statistics, control_flags(family[0], fit.axis))


def _outcomes(study: Study, pair: Pair, fit: WithinFit) -> dict[str, Estimate]:
    conditions = [fit.in_order(pair.model), fit.in_order(pair.control)]
    own, true = (fit.curves(study, conditions, binning, False) for binning in ("within", "true"))
    return {"gap": own.depth([1, -1]), "text": true.depth([0, 1]), "coordinate": true.depth([1, -1])}


def _against_statistics(
    outcome: str, found: dict[Pair, Estimate], statistics: Mapping[str, Mapping[str, float]], flags: tuple[Flag, ...]
) -> Iterator[ResultRow]:
    pairs = [pair for pair, estimate in found.items() if np.isfinite(estimate.value)]
    if len(pairs) < FEWEST_CORPORA:
        return
    if lacking := [pair.model.corpus for pair in found if pair not in pairs]:
        flags += (LEFT_OUT(", ".join(lacking)),)
    values, table = np.array([found[p].value for p in pairs]), pd.DataFrame([statistics[p.model.corpus] for p in pairs])
    ranked = table.loc[:, np.isfinite(table).all() & (table.max() - table.min() > 0)]
    corpora, mismatches = f"{len(pairs)} corpora", next((pair.mismatches for pair in pairs if pair.mismatches), ())
    about = Pair(across([p.model for p in pairs], corpora), across([p.control for p in pairs], corpora), mismatches)

    def row(name: str, measure: str, value: float, *own: Flag) -> ResultRow:
        estimate = Estimate(float(value), n_seeds=min(len(pair.model.subjects) for pair in pairs))
        return ResultRow(about, f"{outcome}_by_{name}_{measure}", estimate, flags=flags + own)

    def error(statistic: np.ndarray | None) -> float:
        return np.sqrt(np.mean(left_out_errors(statistic, values) ** 2))

    yield row("nothing", "error", error(None))
    if len(ranked.columns):
        for name, rho, p in zip(ranked.columns, *rank_test(ranked.to_numpy().T, values), strict=True):
            yield from (row(name, "rho", rho), row(name, "p", p), row(name, "error", error(ranked[name].to_numpy())))
    yield from (row(name, "rho", np.nan, NOT_RANKED) for name in table.columns.difference(ranked.columns))


def _tests(findings: Findings) -> Iterator[tuple[str, dict[str, dict[str, TableLine]]]]:
    """For each outcome of each model and control, its rows by statistic and measure."""
    for outcome in OUTCOMES:
        for found in findings.by_subject():
            tests: dict[str, dict[str, TableLine]] = {}
            for quantity, row in found.items():
                if quantity.startswith(prefix := f"{outcome}_by_"):
                    name, _, measure = quantity.removeprefix(prefix).rpartition("_")
                    tests.setdefault(name, {})[measure] = row
            if tests:
                yield outcome, tests


def answers(findings: Findings) -> Iterator[Answer]:
    for outcome, tests in _tests(findings):
        if ranked := sorted((name for name in tests if "p" in tests[name]), key=lambda name: tests[name]["p"].value):
            predictors = [name for name in ranked if tests[name]["p"].value < 1 - LEVEL]
            verdict = f"{' and '.join(predictors)} predict{'s' * (len(predictors) == 1)} it."
            rho, p, error = (tests[ranked[0]][measure] for measure in _MEASURES)
            evidence = (
                f"The best of {len(ranked)} is {ranked[0]}: a rank correlation of {rho.value:+.2f}, with a corrected p "
                f"of {p.value:.2g}. It misses a corpus that is left out by {number(error.value, False)}; the others' "
                f"mean misses by {number(tests['nothing']['error'].value, False)}"
            )
            about = f"{OUTCOMES[outcome]}, {p.model} against {p.control} on {p.corpus}"
            question = "Does a statistic of the text predict the depth across corpora?"
            yield answer(
                question, p, verdict if predictors else "No statistic is shown to predict it.", evidence, about=about
            )


def tables(findings: Findings) -> Iterator[Table]:
    lines: list[list[Cell]] = [
        [base.corpus, base.model, base.control, OUTCOMES[outcome], name, *((own.get(m), m == "rho") for m in _MEASURES)]
        for outcome, tests in _tests(findings)
        for base in [tests["nothing"]["error"]]
        for name, own in tests.items()
    ]
    if lines:
        header = ["corpus", "model", "control", "outcome", "statistic", *_MEASURES.values()]
        note = "Each p is corrected for the number of statistics. The error is a root mean square over the corpora."
        yield tabulate("atlas", "What predicts the depth", header, lines, note)


def scatter(ax: Axes, statistic: pd.DataFrame, outcome: pd.DataFrame) -> None:
    """A named point for each corpus, with the intervals of both its rows of results."""
    for row in statistic.merge(outcome, on="corpus", suffixes=("_x", "_y")).itertuples():
        ax.plot([row.ci_low_x, row.ci_high_x], [row.value_y] * 2, color="#0072B2", alpha=0.35, linewidth=1)
        ax.plot([row.value_x] * 2, [row.ci_low_y, row.ci_high_y], color="#0072B2", alpha=0.35, linewidth=1)
        ax.plot(row.value_x, row.value_y, "o", color="#0072B2")
        ax.annotate(wrap(row.corpus, 24), (row.value_x, row.value_y), (3, 3), textcoords="offset points", fontsize=7)
    ax.axhline(0, color="#bbbbbb", linewidth=0.8, zorder=0)


def figures(findings: Findings) -> Iterator[ReportFigure]:
    statistics = findings.pooled().query("model == '' and control == ''").dropna(subset="value")
    names = list(statistics["quantity"].unique())
    outcomes = findings.pooled(*(f"atlas_{name}" for name in OUTCOMES))
    for count, ((model, control), own) in enumerate(outcomes.groupby(["model", "control"], sort=False)):
        figure, axes = panels([""] * len(names) * len(OUTCOMES), len(OUTCOMES), size=(3.6, 2.7))
        for ax, (name, outcome) in zip(axes, product(names, OUTCOMES), strict=True):
            scatter(ax, statistics[statistics["quantity"] == name], own[own["quantity"] == f"atlas_{outcome}"])
            ax.set(xlabel=name, ylabel=OUTCOMES[outcome])
        caption = f"Each statistic of the text against the depth of {model} and {control}, with 95% intervals."
        yield ReportFigure(f"atlas_{count + 1}" if count else "atlas", caption, figure)
