"""Statistics on plain arrays: intervals and tests, the well's curves, a corpus's statistics, and subspace fits."""
