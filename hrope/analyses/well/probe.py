"""The well's depths during training."""

import math

import numpy as np

from hrope.analyses.well import Well
from hrope.analyses.well.sums import WithinProducts
from hrope.analyses.well.within import BINNINGS
from hrope.evaluation.measurement import Sample
from hrope.runs.run import Run
from hrope.stats.curves import Cells
from hrope.stats.intervals import Sampling
from hrope.stats.well import WellRules, Wells, default_range
from hrope.stats.within import WithinCurves


def probe_well(run: Run) -> dict[str, float]:
    """The depths on a few validation documents, with loose thresholds: for a dashboard, not a paper."""
    well, documents = Well(min_documents=2), Sample("validation", 2, run.settings.probe_documents).documents(run)
    cells, products = well.cells(run), WithinProducts(axis=well.axis)
    measured = [sums | within for sums, within in cells.measure_with([products], run, documents)]
    arrays = {key: np.stack([each[key] for each in measured]) for key in measured[0]}
    sampling = Sampling(np.arange(len(measured)), draws=0)
    rules = WellRules(min_pairs=20, min_documents=2, fit_range=default_range(run.top_frequency("paragraph")))
    depths = {"u_min": Wells([[[Cells(arrays["sums"], arrays["counts"])]]], rules, sampling).contrast([1], "u_min")[0]}
    for binning in BINNINGS:
        depths[f"depth_{binning}"] = WithinCurves([[[well.within.products(arrays, binning)]]], 2, sampling).depth()
    return {f"well_{name}": depth.value for name, depth in depths.items() if not math.isnan(depth.value)}
