"""Sentences of prose: the sentence marks of all scripts, and abbreviations that Punkt learns from the corpus."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

from data_modules.segment.document import RULES, Paragraph
from data_modules.segment.marks import ENDS_TIGHTLY, ORDINAL, bare, sentence_starts, word_type
from data_modules.segment.paragraphs import LIST_ITEM, SEPARATOR
from data_modules.settings import Layout
from hrope.core.errors import HropeError

TRAINING_CHARS = 2_000_000
_LEAST_COUNT = 5  # a rarer word is too little evidence, and must not be copied into run folders, which are shared
_ENDS_WITH_CJK_MARK = re.compile(r"[。！？｡][。！？｡」』）》】〉”’]*\Z")
_WORD = re.compile(r"\S{1,100}")

Parameters = dict[str, Any]  # a store's punkt.json: abbreviations, and the number of the rules that cut its text


def with_whitespace(sentences: list[str]) -> list[str]:
    """A paragraph's sentences with the whitespace that other tools strip. Our own dumps have it and pass unchanged."""
    sentences = [sentence.encode(errors="replace").decode() for sentence in sentences]
    last = sentences[-1]
    is_dump = last.endswith("\n")
    spaced = []
    for sentence, following in pairwise(sentences):
        ending = sentence[-200:]
        is_tight = _ENDS_WITH_CJK_MARK.search(ending) or (is_dump and ENDS_TIGHTLY.search(ending))
        has_space = sentence[-1].isspace() or following[0].isspace()
        spaced.append(sentence if has_space or is_tight else sentence + " ")
    return [*spaced, last if is_dump else last.rstrip() + SEPARATOR]


def training_text(paragraphs: Iterable[str]) -> str:
    """The first 2 MB of `paragraphs`, for Punkt to learn from. Very long words are cut into pieces."""
    sample = []
    room = TRAINING_CHARS
    for paragraph in paragraphs:
        sample.append(" ".join(_WORD.findall(paragraph[:room])))
        room -= len(paragraph)
        if room <= 0:
            break
    return "\n\n".join(sample)


def train_punkt(text: str) -> Parameters:
    """The frequent `abbreviations` of a text, and its `titles`: the abbreviations that mostly a name follows."""
    words = text.split()
    counts = Counter(word_type(bare(word[:-1])) for word in words if word.endswith("."))
    abbreviations = {word for word in _punkt_abbreviations(text) | {ORDINAL} if counts[word] >= _LEAST_COUNT}

    # A capitalised word is a name if it is mostly written so in mid-sentence too.
    in_mid_sentence = Counter(word.rstrip(".,") for last, word in pairwise(words) if last[-1].isalpha())
    votes: Counter[str] = Counter()
    for last, word in pairwise(words):
        if last.endswith(".") and word[0].isupper():
            stem = bare(last[:-1])
            if word_type(stem) in abbreviations:
                name = word.rstrip(".,")
                in_lower_case = in_mid_sentence[name.lower()]
                is_name = in_mid_sentence[name] > in_lower_case or (not in_lower_case and stem[0].isupper())
                votes[word_type(stem)] += 1 if is_name else -1
    return {"abbreviations": sorted(abbreviations), "titles": sorted(+votes), "rules": RULES}


def _punkt_abbreviations(text: str) -> set[str]:
    """All the words that Punkt takes for abbreviations, however rare."""
    if not text:  # importing NLTK takes a second
        return set()

    from nltk.tokenize.punkt import PunktToken, PunktTrainer

    class QuickToken(PunktToken):
        """Punkt's token, with two shortcuts that nearly halve the time: each distinct word's type is cached, and a
        word is searched for an ellipsis only if it begins like one.
        """

        _get_type = staticmethod(cache(PunktToken("")._get_type))

        @property
        def is_ellipsis(self) -> object:
            return self.tok.startswith("..") and super().is_ellipsis

    trainer = PunktTrainer(token_cls=QuickToken)
    try:
        trainer.train(text)
    except (ValueError, ZeroDivisionError):
        return set()  # Punkt's likelihood ratios are undefined on degenerate text, such as one repeated word
    return trainer.get_params().abbrev_types


def pretrained_punkt() -> Parameters:
    """The abbreviations of NLTK's English model."""
    from nltk.tokenize.punkt import PunktTokenizer

    try:
        abbreviations = sorted(PunktTokenizer("english")._params.abbrev_types)
    except LookupError:
        raise HropeError(
            "corpus.sentences=punkt_tab needs NLTK's punkt_tab data, which is not installed. Run "
            "`python -m nltk.downloader punkt_tab`, or use corpus.sentences=punkt to train Punkt on the corpus."
        ) from None
    return {"abbreviations": abbreviations, "titles": [], "rules": RULES}


class SentenceSplitter:
    """Splits prose by the rules and abbreviations of a store's punkt.json."""

    def __init__(self, parameters: Parameters) -> None:
        self.rules: int = parameters.get("rules", 1)
        self._starts: Callable[[str], Iterator[int]]
        if self.rules < 3:
            from data_modules.segment.earlier import EarlierSplitter

            earlier = EarlierSplitter(parameters)
            self._starts = earlier.starts_by_rules_1 if self.rules == 1 else earlier.starts_by_rules_2
        else:
            abbreviations = set(parameters["abbreviations"])
            self._starts = partial(sentence_starts, abbreviations=abbreviations, titles=set(parameters["titles"]))

    def split(self, prose: str) -> list[str]:
        """Sentences that join to `prose` exactly. Whitespace stays with the sentence before it."""
        edges = sorted({0, *self._starts(prose), len(prose)})
        return [prose[start:end] for start, end in pairwise(edges)]

    def split_paragraph(self, paragraph: Paragraph, layout: Layout) -> Paragraph:
        """The paragraph with its prose in sentences."""
        if layout == "markdown" and self.rules >= 3 and paragraph.kind != "final":
            # An underlined heading reads as prose until its underline comes, so it is split like prose.
            sentences = []
            for line in paragraph.sentences:
                is_one_sentence = line.startswith(("#", "```")) or LIST_ITEM.match(line)
                sentences += [line] if is_one_sentence else self.split(line)
        elif paragraph.kind != "unsplit":
            return paragraph
        elif layout == "chat":
            sentences = self._split_turn(paragraph.sentences)
        else:
            sentences = self.split(paragraph.text)
        return Paragraph(sentences, "heading" if paragraph.kind == "heading" else "final", paragraph.labels)

    def _split_turn(self, lines: list[str]) -> list[str]:
        """Split each line of a chat's turn on its own. A line of fenced code is one sentence."""
        sentences = []
        in_fence = False
        for line in lines:
            text = line.lstrip()
            is_fence = text.startswith(("```", "~~~"))
            first, *rest = [text] if in_fence or is_fence else self.split(text)
            sentences += [line.removesuffix(text) + first, *rest]  # the first keeps the line's indent
            if is_fence and text[:3] not in text.lstrip("`~"):  # one line may both open and close a fence
                in_fence = not in_fence
        return sentences
