"""The two curves of attention against displacement: the sums that are kept of each document, and their fits.

The within-query curve W(k) gives the depth. The published curve U(k) gives U*, the bottom of a parabola through it.
Both come from a(i, j), the log of the mean attention. The sums are made on the model's device, and `hrope.stats` has
the arithmetic of the fits.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from hrope.analyses.common import is_graft
from hrope.core.devices import widest_float
from hrope.core.errors import HropeError
from hrope.evaluation.analysis import LOG_ATTENTION, Analysis, AxisAnalysis
from hrope.evaluation.attention import WindowMeasurement, WindowOutputs, is_hidden, labels_of
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.rows import Flag, ResultRow, caveat
from hrope.evaluation.study import Study
from hrope.model.subject import Subject
from hrope.runs.run import Run
from hrope.stats.intervals import Sampling
from hrope.stats.well import MIN_DOCUMENTS, Cells, WellRules, Wells, default_range
from hrope.stats.within import (
    REACH,
    SIZE,
    AttentionSums,
    Products,
    WithinCurves,
    masked_products,
    run_starts,
    window_products,
)

TOO_FEW_DOCUMENTS = caveat("too_few_documents", "fewer than {} documents tell the displacements 0 to 3 apart")
GRAFT = Flag("graft", "a graft's base already dips at true boundaries, so only gaps by true labels are given")

BINNINGS = ("within", "true")  # the endings of W's quantities: by the model's own labels, and by the true ones
_FEWEST_MEASURED = 16  # displacements of the curve U

Reach = Annotated[int, Field(ge=3, le=1000)]
# From a measurement of the text as it is, the conditions that each group is fitted in. A condition is a list of
# measurements, whose curves are averaged.
Conditions = Callable[[Measurement], list[list[Measurement]]]


def summing_device(device: str) -> str:
    """Where to add up attention. MPS has no float64, and CUDA is slow at sums by index that must be deterministic."""
    on_host = widest_float(device) != torch.float64 or torch.are_deterministic_algorithms_enabled()
    return "cpu" if on_host else device


@lru_cache(maxsize=1)
def _pairs(context: int, device: str) -> Tensor:
    """Each query with each earlier key, as [2, pairs]. A shorter window's pairs are the first ones of these."""
    return torch.tril_indices(context, context, -1, dtype=torch.int32).to(device)


class WellCells(WindowMeasurement):
    """The summed log attention and the number of pairs in each cell: one token distance at one displacement."""

    axis: str
    displacements: int

    def zeros(self, subject: Subject) -> Arrays:
        shape = subject.context, self.displacements + 2
        return {"sums": np.zeros(shape, np.float32), "counts": np.zeros(shape, np.int32)}

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        labels = labels_of(subject, outputs.window, self.axis)
        sums, counts = self.add_up(outputs.log_attention, labels, subject.context)
        return {"sums": sums, "counts": counts}

    def add_up(self, log_attention: Tensor, labels: Tensor, context: int) -> np.ndarray:
        """Return one window's sums and counts, as [2, context, displacements + 2]."""
        device = summing_device(str(log_attention.device))
        length = len(labels)
        queries, keys = _pairs(context, device)[:, : length * (length - 1) // 2]
        values = log_attention.to(device).flatten().index_select(0, keys.add(queries, alpha=length))
        visible = ~is_hidden(values)
        summands = torch.stack((values.where(visible, 0), visible)).double()

        # The last column gathers the negative displacements, and those that are too large. In-place steps are faster.
        last = self.displacements + 1
        labels = labels.to(device, torch.int32)
        column = labels.index_select(0, queries) - labels.index_select(0, keys)
        column.masked_fill_(column < 0, last).clamp_(max=last)
        cell = column.add_(queries - keys, alpha=last + 1).long()
        totals = summands.new_zeros(2, context * (last + 1)).scatter_add_(1, cell.expand(2, -1), summands)
        return totals.view(2, context, -1).cpu().numpy()


def within_products(log_attention: Tensor, labellings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the `window_products` of a(i, j), which is one matrix [time, time] or one for each head."""
    *heads, length, _ = log_attention.shape
    a = log_attention.to(torch.float64, copy=True).contiguous().view(-1, length, length).tril_(-1)
    hidden = is_hidden(a)
    if hidden.any():
        products, pairs = masked_products(a.cpu().numpy(), hidden.cpu().numpy(), labellings)
    else:
        products, pairs = window_products(_attention_sums(a, labellings), labellings)
    return products.reshape(2, len(labellings), *heads, SIZE, SIZE), pairs


def _attention_sums(a: Tensor, labellings: Sequence[np.ndarray]) -> AttentionSums:
    """Reduce `a` [heads, time, time] on its device, so that few numbers leave that device. This overwrites `a`."""
    heads, length, _ = a.shape
    flat = a.flatten(1)
    # In rows that are one longer, each distance falls into a column of its own, the longest first.
    columns = flat[:, :-1].view(heads, length - 1, length + 1).sum(dim=1).cpu().numpy()
    by_distance = np.c_[np.zeros(heads), columns[:, :1:-1]]
    squares = torch.linalg.vector_norm(flat, dim=1).square().cpu().numpy()
    # A running sum over the keys leaves the first key as it is, and gives each run's sum as a difference.
    a.cumsum_(dim=2)
    by_runs = []
    for labels in labellings:
        ends = np.append(run_starts(labels)[1:], length) - 1
        by_runs.append(np.diff(a[:, :, ends].cpu().numpy(), prepend=0))
    return AttentionSums(by_distance, squares, a[:, :, 0].cpu().numpy(), by_runs)


class WithinProducts(WindowMeasurement):
    """The within-query fit's sums, by [with, without] a window's first token and by [the model's own, true] labels."""

    axis: str

    def zeros(self, subject: Subject) -> Arrays:
        return {"products": np.zeros((2, 2, SIZE, SIZE)), "pairs": np.zeros((2, 2, REACH))}

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        own = labels_of(subject, outputs.window, self.axis).numpy()
        true = np.asarray(outputs.window.true.get(self.axis, 0 * own))
        log_attention = outputs.log_attention.to(summing_device(subject.device))
        products, pairs = within_products(log_attention, [own] if np.array_equal(own, true) else [own, true])
        return {"products": products, "pairs": pairs}  # where the two labellings are equal, one is broadcast to both


def _as_measured(measurement: Measurement) -> list[list[Measurement]]:
    return [[measurement]]


class WellFits(AxisAnalysis):
    """The settings under `analysis.well`, and the fits that every analysis of wells makes by them."""

    min_pairs: PositiveInt | None = None  # of tokens, that a cell needs; None: as the runs' scale says
    min_documents: PositiveInt = MIN_DOCUMENTS  # that a cell needs
    fit_range: Reach | None = None  # K, the last displacement fitted; None: by the top frequency
    estimator: Literal["exact", "linear"] = "exact"  # compare at equal token distance, or with one straight line
    displacements: Reach | None = None  # how many are measured; None: 16, or K if larger
    resolve: PositiveFloat = 0.05  # for a gap that is not significant, the size that the advice on more data aims at
    first_token: Literal["keep", "drop"] = "drop"  # of a window, in the within-query fit: often an attention sink

    def last_fitted(self, subject: Subject) -> int:
        """K, the last displacement in the fit of a model's U."""
        return self.fit_range or default_range(subject.top_frequency(self.axis))

    def cells(self, subject: Subject) -> WellCells:
        fitted = self.last_fitted(subject)
        measured = self.displacements or max(_FEWEST_MEASURED, default_range(subject.top_frequency(self.axis)))
        if fitted > measured:
            raise HropeError(
                f"A fit over {fitted} displacements needs more than the {measured} that are "
                f"measured. Set analysis.well.displacements={fitted}, or lower fit_range."
            )
        return WellCells(axis=self.axis, displacements=measured)

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self.cells(subject), WithinProducts(axis=self.axis)]

    def rules(self, subjects: list[Subject]) -> WellRules:
        """Return the thresholds for fitting models together. The range is the shortest of those that see the axis."""
        seeing = [subject for subject in subjects if subject.sees(self.axis)] or subjects
        fit_range = min(*map(self.last_fitted, seeing), *(self.cells(subject).displacements for subject in subjects))
        min_pairs = self.min_pairs or max(subject.defaults.min_pairs for subject in subjects)
        return WellRules(min_pairs, self.min_documents, fit_range, self.estimator)

    def wells(
        self,
        study: Study,
        *groups: Group,
        bootstrap: bool = True,
        conditions: Conditions = _as_measured,
        reach: int = 0,
        **changed_rules: Any,
    ) -> Wells:
        """Fit U on the cells that all the groups share. The curves go out to `reach` if that is beyond the fit."""
        cells = [
            [[Cells(**study.data(subject, measurement)) for measurement in condition] for subject in group.subjects]
            for group in groups
            for condition in conditions(self.cells(group.first))
        ]
        rules = self.rules([subject for group in groups for subject in group.subjects])
        return Wells(cells, replace(rules, **changed_rules), study.sampling(groups[0], bootstrap), reach)

    def have_wells(self, study: Study, *groups: Group) -> bool:
        """Whether all the groups have a well, each by its own fit at all its seeds. No comparison may overrule that."""
        keys = {group.key for group in groups}
        wholes = [whole for whole in study.groups if whole.key in keys]
        return all(self.wells(study, whole, bootstrap=False).status() == "ok" for whole in wholes)

    def products(self, arrays: Arrays, binning: str) -> Products:
        """Choose the sums for one fit of W from the arrays of `WithinProducts`."""
        chosen = slice(None), int(self.first_token == "drop"), BINNINGS.index(binning)
        return Products(arrays["products"][chosen], arrays["pairs"][chosen])

    def curves(
        self, study: Study, binning: str, *groups: Group, bootstrap: bool = True, conditions: Conditions = _as_measured
    ) -> WithinCurves:
        """Fit W for all the groups, on the same resampled documents."""
        products = [
            [[self.products(study.data(subject, each), binning) for each in condition] for subject in group.subjects]
            for group in groups
            for condition in conditions(WithinProducts(axis=self.axis))
        ]
        return WithinCurves(products, self.min_documents, study.sampling(groups[0], bootstrap))

    def without_graft_gaps(self, rows: Iterable[ResultRow]) -> Iterator[ResultRow]:
        """Withhold the gaps in which each graft goes by its own labels: their base alone would give a large one."""
        for row in rows:
            # U goes by the control's own labels if it has the axis, and by the true ones otherwise.
            control_has_axis = row.groups[-1].first.sees(self.axis)
            by_own_labels = "_within" in row.quantity or (control_has_axis and "_true" not in row.quantity)
            if by_own_labels and isinstance(row.about, Pair) and is_graft(row.about):
                row = row.withheld(GRAFT)
            yield row


class AnalysisOfWells(Analysis):
    """An analysis that fits wells, by the settings under `analysis.well` if that analysis is chosen too."""

    units = {"": LOG_ATTENTION}

    well: WellFits = WellFits()  # how its wells are measured and fitted

    def with_shared_settings(self, others: Iterable[Analysis]) -> Self:
        well = next((other for other in others if isinstance(other, WellFits)), self.well)
        return self.model_copy(update={"well": well})

    @property
    def axis(self) -> str:
        return self.well.axis

    def why_not_applicable(self, subject: Subject) -> str | None:
        return self.well.why_not_applicable(subject)


def probe_well(run: Run) -> dict[str, float]:
    """Return the depths during training, from a few validation documents and loose thresholds, for a dashboard."""
    well = WellFits(min_pairs=20, min_documents=2)
    documents = Sample("validation", 2, run.settings.probe_documents).documents(run)
    both = well.cells(run).measure_with([WithinProducts(axis=well.axis)], run, documents)
    measured = [cells | products for cells, products in both]
    arrays = {key: np.stack([document[key] for document in measured]) for key in measured[0]}
    sampling = Sampling(np.arange(len(measured)), draws=0)
    wells = Wells([[[Cells(arrays["sums"], arrays["counts"])]]], well.rules([run]), sampling)
    depths = {"u_min": wells.contrast("u_min")[0]}
    for binning in BINNINGS:
        depths[f"depth_{binning}"] = WithinCurves([[[well.products(arrays, binning)]]], 2, sampling).depth()
    return {f"well_{name}": depth.value for name, depth in depths.items() if not np.isnan(depth.value)}
