"""Sentences of prose: NLTK's Punkt, trained on the corpus, and CJK sentence marks."""

import gc
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from hrope.core.errors import HropeError

TRAINING_CHARS = 2_000_000
_CJK_MARK = r"[。！？｡][。！？｡」』）》】〉”’]*"
_CJK_END = re.compile(_CJK_MARK + r"\s*")
_ENDS_WITH_CJK_MARK = re.compile(_CJK_MARK + r"\Z")
_SPACE = re.compile(r"\s+")
_WORD = re.compile(r"\S{1,100}")

Parameters = dict[str, Any]


def needs_no_space(sentence: str) -> bool:
    """Whether the next sentence may follow this one directly."""
    return sentence[-1].isspace() or bool(_ENDS_WITH_CJK_MARK.search(sentence[-200:]))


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

    def split(self, paragraph: str) -> list[str]:
        """Sentences that join to `paragraph` exactly. Whitespace stays with the sentence before it."""
        cuts = set() if paragraph.isascii() else {match.end() for match in _CJK_END.finditer(paragraph)}
        for _, end in self._punkt.span_tokenize(paragraph):
            # Punkt also breaks inside runs such as `?!"x`; a sentence ends only before whitespace.
            if space := _SPACE.match(paragraph, end):
                cuts.add(space.end())
        edges = sorted(cuts | {0, len(paragraph)})
        return [paragraph[start:end] for start, end in pairwise(edges)]
