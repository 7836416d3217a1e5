"""Over five corpora or more: which statistic of the text predicts the gap, and each of the depth's two parts?"""

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hrope.analyses.corpus_stats import text
from hrope.analyses.well.flags import control_flags, is_graft
from hrope.analyses.well.within import WithinFit
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Pair, across
from hrope.evaluation.plots import ReportFigure, panels, wrap
from hrope.evaluation.rows import Flag, ResultRow, caveat
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, tabulate
from hrope.evaluation.verdicts import Question
from hrope.runs.differences import partition
from hrope.stats.intervals import Estimate
from hrope.stats.ranks import left_out_errors, rank_test

FEWEST_CORPORA = 5
OUTCOMES = {"gap": "gap in depth", "text": "shared part", "coordinate": "coordinate's part"}
NOT_RANKED = Flag("not_ranked", "some corpus has no value, or all have the same")
LEFT_OUT = caveat("left_out", "without {}, where it could not be measured")
BEST = caveat("best", "the best statistic is the {}, and p allows for that choice")
TITLES = {f"{outcome}_best_rho": f"best rank correlation with the {title}" for outcome, title in OUTCOMES.items()}
QUESTION = Question("Does a statistic of the text predict the depth across corpora?", ".*_best_rho", "either side")
_MEASURES = {"rho": "rank correlation", "p": "corrected p", "error": "error, left out"}


def rows(
    study: Study, pairs: list[Pair], fit: WithinFit, statistics: Mapping[str, Mapping[str, float]]
) -> Iterator[ResultRow]:
    """For each model and control that enough corpora have. `statistics` are by corpus and name."""
    for family in partition(pairs, lambda pair: (pair.model.label, pair.control.label)):
        if len(family) < FEWEST_CORPORA:
            continue
        outcomes = {pair: _outcomes(study, pair, fit) for pair in family}
        for name in (name for name in OUTCOMES if name != "gap" or not is_graft(family[0])):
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
    seeds = min(len(pair.model.subjects) for pair in pairs)

    def row(name: str, measure: str, value: float, *own: Flag) -> ResultRow:
        estimate = Estimate(float(value), n_seeds=seeds)
        return ResultRow(about, f"{outcome}_by_{name}_{measure}", estimate, flags=flags + own)

    def error(statistic: np.ndarray | None) -> float:
        return np.sqrt(np.mean(left_out_errors(statistic, values) ** 2))

    yield row("nothing", "error", error(None))
    if len(ranked.columns):
        tests = list(zip(ranked.columns, *rank_test(ranked.to_numpy().T, values), strict=True))
        name, rho, p = min(tests, key=lambda test: test[2])
        best = Estimate(float(rho), n_seeds=seeds, p=float(p))
        yield ResultRow(about, f"{outcome}_best_rho", best, flags=(*flags, BEST(text.TITLES[name])))
        for name, rho, p in tests:
            yield from (row(name, "rho", rho), row(name, "p", p), row(name, "error", error(ranked[name].to_numpy())))
    yield from (row(name, "rho", np.nan, NOT_RANKED) for name in table.columns.difference(ranked.columns))


def tables(findings: Findings) -> Iterator[Table]:
    lines: list[list[Cell] | str] = []
    for found, outcome in product(findings.by_subject(), OUTCOMES):
        if base := found.get(f"{outcome}_by_nothing_error"):
            lines.append(f"The {OUTCOMES[outcome]}, {base.model} against {base.control} on {base.corpus}")
            for name, title in (text.TITLES | {"nothing": "none: the others' mean"}).items():
                if any(cells := [found.get(f"{outcome}_by_{name}_{measure}") for measure in _MEASURES]):
                    lines.append([title, *cells])
    note = "Each p is corrected for the number of statistics. The error is a root mean square over the corpora."
    yield tabulate("atlas", "What predicts the depth", ["statistic", *_MEASURES.values()], lines, note)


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
            ax.set(xlabel=text.TITLES[name], ylabel=OUTCOMES[outcome])
        caption = f"Each statistic of the text against the depth of {model} and {control}, with 95% intervals."
        yield ReportFigure(f"atlas_{count + 1}" if count else "atlas", caption, figure)
