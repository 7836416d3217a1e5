"""Sentences of prose: the sentence marks of all scripts, and abbreviations that Punkt learns from the corpus."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from data_modules.segment import chat
from data_modules.segment.document import RULES, Paragraph
from data_modules.segment.markdown import is_one_sentence
from data_modules.segment.marks import ends_tightly, sentence_starts
from data_modules.segment.prose import SEPARATOR
from data_modules.settings import Layout
from hrope.core.errors import HropeError

TRAINING_CHARS = 2_000_000
_ENDS_WITH_CJK_MARK = re.compile(r"[。！？｡][。！？｡」』）》】〉”’]*\Z")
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
    """The abbreviations of `text`, as JSON data."""
    if not text:
        return {"abbreviations": [], "titles": []}

    from data_modules.segment.punkt import learn_abbreviations

    return learn_abbreviations(text)


def pretrained_punkt() -> Parameters:
    from nltk.tokenize.punkt import PunktTokenizer

    try:
        abbreviations = sorted(PunktTokenizer("english")._params.abbrev_types)
    except LookupError:
        raise HropeError(
            "corpus.sentences=punkt_tab needs NLTK's punkt_tab data, which is not installed. Run "
            "`python -m nltk.downloader punkt_tab`, or use corpus.sentences=punkt to train Punkt on the corpus."
        ) from None
    return {"abbreviations": abbreviations, "titles": []}


def for_store(parameters: Parameters) -> Parameters:
    """What a store keeps in punkt.json: the abbreviations, and the number of the rules that cut its text."""
    return parameters | {"rules": RULES}


class SentenceSplitter:
    """Splits prose by the rules and abbreviations of a store's punkt.json."""

    def __init__(self, parameters: Parameters) -> None:
        self.rules: int = parameters.get("rules", 1)
        self._starts: Callable[[str], Iterator[int]]
        if self.rules < 3:
            from data_modules.segment.earlier.sentences import EarlierSplitter

            self._starts = EarlierSplitter(parameters).sentence_starts
        else:
            abbreviations, titles = set(parameters["abbreviations"]), set(parameters["titles"])
            self._starts = partial(sentence_starts, abbreviations=abbreviations, titles=titles)

    def split(self, prose: str) -> list[str]:
        """Sentences that join to `prose` exactly. Whitespace stays with the sentence before it."""
        return [prose[start:end] for start, end in pairwise(sorted({0, *self._starts(prose), len(prose)}))]

    def split_paragraph(self, paragraph: Paragraph, layout: Layout) -> Paragraph:
        """The paragraph with its prose in sentences."""
        if layout == "markdown" and self.rules >= 3 and paragraph.kind != "final":
            # An underlined heading reads as prose until its underline comes, so it is split like prose.
            parts = ([part] if is_one_sentence(part) else self.split(part) for part in paragraph.sentences)
            sentences = [sentence for part in parts for sentence in part]
        elif layout == "chat" and paragraph.kind == "unsplit":
            sentences = list(chat.sentences(paragraph.sentences, self.split))
        elif paragraph.kind == "unsplit":
            sentences = self.split(paragraph.text)
        else:
            return paragraph
        return replace(paragraph, sentences=sentences, kind="heading" if paragraph.kind == "heading" else "final")
