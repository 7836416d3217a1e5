"""Build a corpus store. `cache.open_store` is the entry point, and `builder.py` has the steps in their order."""
