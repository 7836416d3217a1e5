"""Learn a corpus's abbreviations with NLTK's Punkt. Importing this imports NLTK."""

import gc
from collections import Counter
from functools import lru_cache, partial
from itertools import pairwise

from nltk.tokenize.punkt import PunktToken, PunktTrainer

from data_modules.segment.marks import ORDINAL, bare, word_type

# A rarer word is too little evidence, and must not be copied into run folders, which are shared.
_LEAST_COUNT = 5


class QuickToken(PunktToken):
    """Works out the type of each distinct word once."""

    _get_type = staticmethod(lru_cache(1 << 17)(partial(PunktToken._get_type, PunktToken(""))))

    @property
    def is_ellipsis(self) -> object:
        return self.tok.startswith("..") and super().is_ellipsis


def learn_abbreviations(text: str) -> dict[str, list[str]]:
    """The frequent `abbreviations` of a text, and the `titles` among them: those that names follow."""
    words = text.split()
    counts = Counter(word_type(bare(word[:-1])) for word in words if word.endswith("."))
    abbreviations = {word for word in _punkt_abbreviations(text) | {ORDINAL} if counts[word] >= _LEAST_COUNT}

    # A capitalised word is a name if it is mostly written so in mid-sentence too.
    in_mid_sentence = Counter(word.rstrip(".,") for last, word in pairwise(words) if last[-1].isalpha())
    votes: Counter[str] = Counter()
    for last, word in pairwise(words):
        if last.endswith(".") and word[0].isupper() and word_type(stem := bare(last[:-1])) in abbreviations:
            as_name, as_word = in_mid_sentence[word.rstrip(".,")], in_mid_sentence[word.rstrip(".,").lower()]
            votes[word_type(stem)] += 1 if as_name > as_word or (not as_word and stem[0].isupper()) else -1
    return {"abbreviations": sorted(abbreviations), "titles": sorted(+votes)}


def _punkt_abbreviations(text: str) -> set[str]:
    trainer = PunktTrainer(token_cls=QuickToken)
    collecting = gc.isenabled()
    gc.disable()  # Punkt keeps an object for each word, which the collector would scan again and again
    try:
        trainer.train(text, finalize=True)
    except (ValueError, ZeroDivisionError):
        return set()  # Punkt's likelihood ratios are undefined on degenerate text, such as one repeated word
    finally:
        if collecting:
            gc.enable()
    return set(trainer.get_params().abbrev_types)
