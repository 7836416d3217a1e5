"""Measure finished runs. See `python evaluate.py --help`."""

from hrope.cli.commands import evaluate

if __name__ == "__main__":
    evaluate()
