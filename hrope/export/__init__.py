"""The two ways into transformers: a run as a folder that it loads, and an encoding attached to one of its models."""
