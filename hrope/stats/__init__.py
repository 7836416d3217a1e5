"""Well fits, intervals and subspace fits, on plain arrays."""
