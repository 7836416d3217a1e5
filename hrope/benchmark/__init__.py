"""`hrope-benchmark`, from top to bottom.

`plan.py` says what is trained, `timing.py` what that costs, and `leaderboard.py` what is known of the built-in
encodings. `scores.py` measures and judges the runs, and `summary.py` asks the questions and shows their answers.
"""
