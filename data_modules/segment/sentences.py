"""Sentences of prose: NLTK's Punkt, trained on the corpus, and the sentence marks of all scripts."""

import gc
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from data_modules.segment.document import RULES
from data_modules.segment.marks import ends_tightly, sentence_starts
from data_modules.segment.prose import SEPARATOR
from hrope.core.errors import HropeError

TRAINING_CHARS = 2_000_000
_CJK_MARK = r"[。！？｡][。！？｡」』）》】〉”’]*"
_CJK_END = re.compile(_CJK_MARK + r"\s*")
_ENDS_WITH_CJK_MARK = re.compile(_CJK_MARK + r"\Z")
_SPACE = re.compile(r"\s+")
_WORD = re.compile(r"\S{1,100}")

Parameters = dict[str, Any]


def with_whitespace(sentences: list[str]) -> list[str]:
    """A paragraph's sentences with the whitespace that other tools strip. Our own dumps have it and pass unchanged."""
    sentences = [sentence.encode(errors="replace").decode() for sentence in sentences]
    last, is_ours = sentences[-1], sentences[-1].endswith("\n")

    def needs_space(sentence: str, following: str) -> bool:
        tight = _ENDS_WITH_CJK_MARK.search(sentence[-200:]) or (is_ours and ends_tightly(sentence))
        return not (sentence[-1].isspace() or following[0].isspace() or tight)

    spaced = [sentence + " " * needs_space(sentence, following) for sentence, following in pairwise(sentences)]
    return [*spaced, last if is_ours else last.rstrip() + SEPARATOR]


def training_text(paragraphs: Iterable[str]) -> str:
    """The first 2 MB of `paragraphs`."""
    sample, room = [], TRAINING_CHARS
    for paragraph in paragraphs:
        sample.append(" ".join(_WORD.findall(paragraph[:room])))
        room -= len(paragraph)
        if room <= 0:
            break
    return "\n\n".join(sample)


def train_punkt(text: str) -> Parameters:
    """Punkt's parameters as JSON data."""
    if not text:
        return {"abbreviations": [], "collocations": [], "starters": [], "orthography": {}}

    from nltk.tokenize.punkt import PunktTrainer

    from data_modules.segment.punkt import QuickToken

    trainer = PunktTrainer(token_cls=QuickToken)
    collecting = gc.isenabled()
    gc.disable()  # Punkt keeps an object for each word, which the collector would scan again and again
    try:
        trainer.train(text, finalize=True)
    except (ValueError, ZeroDivisionError):
        # Punkt's likelihood ratios are undefined on degenerate text, such as one repeated word.
        return train_punkt("")
    finally:
        if collecting:
            gc.enable()
    return _as_data(trainer.get_params())


def pretrained_punkt() -> Parameters:
    from nltk.tokenize.punkt import PunktTokenizer

    try:
        return _as_data(PunktTokenizer("english")._params)
    except LookupError:
        raise HropeError(
            "corpus.sentences=punkt_tab needs NLTK's punkt_tab data, which is not installed. Run "
            "`python -m nltk.downloader punkt_tab`, or use corpus.sentences=punkt to train Punkt on the corpus."
        ) from None


def for_store(parameters: Parameters, is_wikitext: bool) -> Parameters:
    """What a store keeps in punkt.json: Punkt's parameters, and the number of the rules that cut its sentences."""
    # WikiText has spaces around every mark and quote, which leaves the later rules nothing to go by.
    return parameters | {"rules": 1 if is_wikitext else RULES}


def _as_data(parameters: Any) -> Parameters:
    return {
        "abbreviations": sorted(parameters.abbrev_types),
        "collocations": sorted(map(list, parameters.collocations)),
        "starters": sorted(parameters.sent_starters),
        "orthography": {word: flags for word, flags in sorted(parameters.ortho_context.items()) if flags},
    }


class SentenceSplitter:
    def __init__(self, parameters: Parameters) -> None:
        from nltk.tokenize.punkt import PunktParameters

        from data_modules.segment.punkt import QuickTokenizer

        punkt = PunktParameters()
        punkt.abbrev_types = set(parameters["abbreviations"])
        punkt.collocations = set(map(tuple, parameters["collocations"]))
        punkt.sent_starters = set(parameters["starters"])
        punkt.ortho_context.update(parameters["orthography"])
        self._punkt = QuickTokenizer(punkt)
        self.rules: int = parameters.get("rules", 1)

    def split(self, paragraph: str) -> list[str]:
        """Sentences that join to `paragraph` exactly. Whitespace stays with the sentence before it."""
        cuts = sentence_starts(paragraph, self._punkt.period_ends) if self.rules > 1 else self._punkt_alone(paragraph)
        return [paragraph[start:end] for start, end in pairwise(sorted({0, *cuts, len(paragraph)}))]

    def _punkt_alone(self, paragraph: str) -> Iterator[int]:
        """The cuts of the first rules."""
        if not paragraph.isascii():
            yield from (match.end() for match in _CJK_END.finditer(paragraph))
        for _, end in self._punkt.span_tokenize(paragraph):
            # Punkt also breaks inside runs such as `?!"x`; a sentence ends only before whitespace.
            if space := _SPACE.match(paragraph, end):
                yield space.end()
