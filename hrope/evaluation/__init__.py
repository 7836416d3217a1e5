"""The engine that every analysis runs on. `engine.py` has the steps in order, and `verdicts.verdict` the verdict."""
