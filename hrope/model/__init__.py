"""The transformer, its loss and the reading of its attention."""
