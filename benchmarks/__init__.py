"""Speed, memory and calibration, as ratios within one run. See `python -m benchmarks --help`."""
