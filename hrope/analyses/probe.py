"""A quick look at the well of a model that is still training."""

import math

import numpy as np

from hrope.analyses.measurement import Sample
from hrope.analyses.well import Well
from hrope.runs.run import Run
from hrope.stats.curves import Cells
from hrope.stats.intervals import Sampling
from hrope.stats.well import WellRules, Wells, default_range


def probe_well(run: Run) -> dict[str, float]:
    """The lowest U(k) on a few validation documents, with loose thresholds: for a dashboard, not a paper."""
    cells = Well().cells(run)
    measured = [cells.measure(run, d) for d in Sample("validation", 2, run.settings.probe_documents).documents(run)]
    stacked = Cells(*(np.stack([arrays[key] for arrays in measured]) for key in ("sums", "counts")))
    rules = WellRules(min_pairs=20, min_documents=2, fit_range=default_range(run.top_frequency("paragraph")))
    lowest, _ = Wells([[[stacked]]], rules, Sampling(np.arange(len(measured)), draws=0)).contrast([1], "u_min")
    return {} if math.isnan(lowest.value) else {"well_u_min": lowest.value}
