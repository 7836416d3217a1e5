"""The models: the transformer, grafts and pretrained models, and the reading of their attention."""
