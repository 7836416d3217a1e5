"""Rules 1 and 2, by which the stores of formats 1 and 2 were cut. Their runs still encode new text this way.

These rules read ahead: a boundary can depend on the next word, or on the rest of the file. Do not change them.
"""
