"""Shortcuts through Punkt that leave its results as they are. Importing this imports NLTK."""

import re
from functools import lru_cache, partial

from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer, PunktToken

_WORD_PERIOD_WORD = re.compile(r"([A-Za-z]{2,})\. +[A-Za-z]+,?")


class QuickToken(PunktToken):
    """Works out the type of each distinct word once."""

    _get_type = staticmethod(lru_cache(1 << 17)(partial(PunktToken._get_type, PunktToken(""))))

    @property
    def is_ellipsis(self) -> object:
        return self.tok.startswith("..") and super().is_ellipsis


class QuickTokenizer(PunktSentenceTokenizer):
    def __init__(self, parameters: PunktParameters) -> None:
        super().__init__(parameters, token_cls=QuickToken)
        self._doubtful = parameters.abbrev_types | {first for first, _ in parameters.collocations}

    def text_contains_sentbreak(self, text: str) -> bool:
        """A period after a plain word ends a sentence, unless Punkt has learnt something about that word."""
        plain = _WORD_PERIOD_WORD.fullmatch(text)
        return bool(plain and plain.group(1).lower() not in self._doubtful) or super().text_contains_sentbreak(text)

    def period_ends(self, word: str, following: str) -> bool:
        """Whether the period at the end of `word` ends a sentence, given the word that follows it."""
        stem = word[:-1]
        if len(stem) > 1 and stem.isalpha() and stem.lower() not in self._doubtful:
            return True
        last, after = self._lang_vars.word_tokenize(word)[-1], self._lang_vars.word_tokenize(following)[:1]
        first, *_ = self._annotate_tokens(map(QuickToken, [last, *after]))
        return bool(first.sentbreak)
