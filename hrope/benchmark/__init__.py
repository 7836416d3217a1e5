"""`hrope-benchmark`: `plan.py` plans and trains the runs, and `scores.py` is the analysis that compares them."""
