"""A training job. `plan.py` plans it once, `job.py` skips it or takes its folder, and `fit.py` trains it."""
