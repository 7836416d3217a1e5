"""hrope-explore: a page on loopback that shows one text's attention, and what an edit of its boundaries does."""
