"""Text to documents, to tokens with structure, to batches."""
