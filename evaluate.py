"""Measure finished runs. See `python evaluate.py --help`."""

from hrope.cli.evaluate import main

if __name__ == "__main__":
    main()
