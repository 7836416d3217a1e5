"""A run as a folder that transformers loads."""
