"""A transformers model, behind the same protocol as a run."""
