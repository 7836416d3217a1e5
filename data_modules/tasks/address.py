"""Name the first letter of the paragraph k back: `|fa|kcc|b|pe|ah|dmo?2a6f1d`."""

import numpy as np

from data_modules.tasks.example import Drawn, letters

_PARAGRAPHS, _QUESTIONS = 6, 3


def address(rng: np.random.Generator, size: int) -> Drawn:
    """Six paragraphs have 1 to 6 letters for each unit of size. A last one asks for three of them by distance."""
    paragraphs = [[ord("|"), *letters(rng, 16, n)] for n in rng.integers(1, 6 * size + 1, _PARAGRAPHS)]
    start, questions = sum(map(len, paragraphs)), [ord("?")]
    for back in rng.permutation(_PARAGRAPHS)[:_QUESTIONS] + 1:
        questions += [ord(str(back)), paragraphs[-back][1]]
    return [*paragraphs, questions], range(start + 2, start + len(questions), 2)
