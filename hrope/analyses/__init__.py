"""One question a file: measure per document, then summarise."""
