"""The run folder: its identity, manifest and weights, and finding runs."""
