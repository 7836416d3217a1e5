"""Sentences under rules 1 (Punkt and CJK marks) and rules 2 (`marks.py`). Importing this imports NLTK."""

import re
from collections.abc import Iterator
from typing import Any

from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

from data_modules.segment.earlier.marks import sentence_starts
from data_modules.segment.punkt import QuickToken

_CJK_END = re.compile(r"[。！？｡][。！？｡」』）》】〉”’]*\s*")
_SPACE = re.compile(r"\s+")
_WORD_PERIOD_WORD = re.compile(r"([A-Za-z]{2,})\. +[A-Za-z]+,?")


class QuickTokenizer(PunktSentenceTokenizer):
    """Punkt, with shortcuts that leave its results as they are."""

    def __init__(self, parameters: PunktParameters) -> None:
        super().__init__(parameters, token_cls=QuickToken)
        self._doubtful = parameters.abbrev_types | {first for first, _ in parameters.collocations}

    def text_contains_sentbreak(self, text: str) -> bool:
        """A period after a plain word ends a sentence, unless Punkt has learned something about that word."""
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


class EarlierSplitter:
    def __init__(self, parameters: dict[str, Any]) -> None:
        punkt = PunktParameters()
        punkt.abbrev_types = set(parameters["abbreviations"])
        punkt.collocations = set(map(tuple, parameters.get("collocations", ())))
        punkt.sent_starters = set(parameters.get("starters", ()))
        punkt.ortho_context.update(parameters.get("orthography", {}))
        self._punkt, self._rules = QuickTokenizer(punkt), parameters.get("rules", 1)

    def sentence_starts(self, paragraph: str) -> Iterator[int]:
        return sentence_starts(paragraph, self._punkt.period_ends) if self._rules > 1 else self._punkt_alone(paragraph)

    def _punkt_alone(self, paragraph: str) -> Iterator[int]:
        if not paragraph.isascii():
            yield from (match.end() for match in _CJK_END.finditer(paragraph))
        for _, end in self._punkt.span_tokenize(paragraph):
            # Punkt also breaks inside runs such as `?!"x`; a sentence ends only before whitespace.
            if space := _SPACE.match(paragraph, end):
                yield space.end()
