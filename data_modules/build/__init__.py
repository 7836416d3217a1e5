"""Making a store. `cache.open_store` is the way in, and `builder` has the steps in their order."""
