"""Rules 1 and 2, by which the stores of formats 1 and 2 were cut. Their runs still encode new text this way.

These rules read ahead: a boundary can depend on the next word, or on the rest of the file. Their results must never
change, so before you change a function or a pattern that this module imports, give this module its own copy.
Importing this module imports NLTK.
"""

import re
import tokenize
import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import regex
from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer, PunktToken

from data_modules.segment import marks
from data_modules.segment.document import Notes, Paragraph
from data_modules.segment.paragraphs import (
    SEPARATOR,
    between_blank_lines,
    cut_paragraphs,
    indent,
    keeping_lines,
    label_sections,
    markdown_blocks,
    unwrap_items,
    without_front_matter,
)
from data_modules.settings import Layout

_LIST_ITEM = re.compile(r"\s*([-*+]\s|\d{1,9}[.)]\s|\|)")


def paragraphs(lines: list[str], layout: Layout, rules: int) -> list[Paragraph]:
    """The paragraphs of a text. Four layouts differ from rules 3."""
    if layout == "markdown":
        return label_sections(_markdown(lines, rules), mark=None)
    if layout == "python":
        edges = [0, *_logical_line_ends(lines)]
        return keeping_lines("\n".join(lines[start:end]) for start, end in pairwise(edges))
    if layout == "indented":  # the margin is that of the whole text
        margin = min(map(indent, filter(None, lines)), default=0)
        spaced = []
        for line in lines:
            spaced += ["", line] if indent(line) > margin else [line]
        return between_blank_lines(spaced)
    found = cut_paragraphs(lines, layout, Notes())
    if layout == "wikitext":  # a line that begins with `=` and is no heading is prose
        for paragraph in label_sections(found, mark=None):
            if paragraph.kind == "final":
                paragraph.kind = "unsplit"
    return found


def _markdown(lines: list[str], rules: int) -> list[Paragraph]:
    """A heading is one sentence, and so is each item of a list. Under rules 1, front matter and indents are prose."""
    found = markdown_blocks(without_front_matter(lines) if rules > 1 else lines, indented_code=rules > 1)
    for paragraph in found:
        block = paragraph.sentences
        if paragraph.kind == "heading":
            paragraph.sentences = ["\n".join(block).strip() + SEPARATOR]
        elif paragraph.kind == "unsplit":
            starts = [index for index, line in enumerate(block) if _LIST_ITEM.match(line)]
            if 0 in starts or len(starts) > 1:
                paragraph.kind = "final"
            else:
                starts = []
            paragraph.sentences = unwrap_items(block, starts)
    return found


def _logical_line_ends(lines: list[str]) -> list[int]:
    """The numbers of the lines on which a statement, a comment line or a blank line of Python ends.

    If Python's tokenizer rejects the file, every line ends one.
    """
    ends = {len(lines)}
    depth = 0
    try:
        with warnings.catch_warnings(action="ignore"):  # the tokenizer warns of odd escapes in the corpus
            for token in tokenize.generate_tokens((line + "\n" for line in lines).__next__):
                if token.type == tokenize.OP:
                    depth += (token.string in "([{") - (token.string in ")]}")
                if token.type == tokenize.ERRORTOKEN or depth < 0:
                    raise SyntaxError
                if token.type in (tokenize.NEWLINE, tokenize.NL) and depth == 0:
                    ends.add(token.start[0])
    except (tokenize.TokenError, SyntaxError, ValueError, SystemError):
        ends.update(range(1, len(lines)))
    return sorted(ends)


_CJK_END = re.compile(r"[。！？｡][。！？｡」』）》】〉”’]*\s*")
_SPACE = re.compile(r"\s+")

_CLOSER = r"""[\p{Sentence_Break=Close}*_]|\h[\p{Pf}\p{Pe}"']"""  # French puts a space before »
# Before a space, any quote closes. Without a space (`tight`), only a bracket or a quote that says so by its shape.
_END = regex.compile(
    rf"(?P<marks>[.!?]++|{marks.OTHER_MARK}(?:{marks.OTHER_MARK}|[!?])*+|;(?<=\p{{Greek}};))(*SKIP)"
    rf"(?:(?P<tail>(?:{marks.CITATION}|{_CLOSER}){{0,20}})\s++|(?<![.!?;]|\d．)(?P<tight>[\p{{Pe}}\p{{Pf}}]*+))",
    regex.V1,
)
_CANNOT_BEGIN = regex.compile(r"[\p{Pf}\p{Pe}]*(?:[,;，、；：،]|:\s|[.!?](?!\w))")
_LOWER_CASE = regex.compile(r"(?:[—–] ?)?\p{Ll}")
_SAID = "said|asked|replied|answered|cried|shouted|whispered|exclaimed|called|demanded"
_DIALOGUE_TAG = regex.compile(rf"(?:\p{{Lu}}[\w.]* ){{1,2}}(?:{_SAID})(?: \w+ly)?[.,]|と|って")


class EarlierSplitter(PunktSentenceTokenizer):
    """Finds the starts of sentences with all that Punkt learned from a corpus, as a store's punkt.json holds it."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        learned = PunktParameters()
        learned.abbrev_types = set(parameters["abbreviations"])
        learned.collocations = set(map(tuple, parameters.get("collocations", ())))
        learned.sent_starters = set(parameters.get("starters", ()))
        learned.ortho_context.update(parameters.get("orthography", {}))
        super().__init__(learned)

    def starts_by_rules_1(self, paragraph: str) -> Iterator[int]:
        """A sentence begins after a CJK mark, and where Punkt says so."""
        for match in _CJK_END.finditer(paragraph):
            yield match.end()
        for _, end in self.span_tokenize(paragraph):
            # Punkt also breaks inside runs such as `?!"x`; a sentence ends only before whitespace.
            if space := _SPACE.match(paragraph, end):
                yield space.end()

    def starts_by_rules_2(self, paragraph: str) -> Iterator[int]:
        """A sentence can end at the marks of any script. Punkt tells a full stop from an abbreviation."""
        has_capitals = not paragraph.islower()  # in a text without capitals, a small letter says nothing
        numbering = marks.NUMBERING.match(paragraph)
        for end in _END.finditer(paragraph, numbering.end() if numbering else 0):
            mark = end["marks"]
            tail = end["tail"] or end["tight"]
            start = end.end()
            quote = paragraph[start : start + 1]
            if end["tight"] is not None and quote in ('"', "'") and paragraph.count(quote, 0, start) % 2:
                tail = quote  # a straight quote closes if an odd number stand before it
                start += 1
            if start == len(paragraph) or _CANNOT_BEGIN.match(paragraph, start):
                continue
            if mark[-1] == ".":
                before = paragraph[max(end.start() - marks.LONGEST_WORD, 0) : end.start()]
                following = paragraph[start : start + marks.LONGEST_WORD].split()[0]
                word = before.rpartition(" ")[2] + mark
                first = following[0]
                goes_on = (has_capitals and first.islower()) if tail else _is_abbreviated(before, first)
                if not goes_on and (self._period_ends(word, following) or (tail and self._period_ends(word, tail[0]))):
                    yield start
            else:
                is_speech = tail and _DIALOGUE_TAG.match(paragraph, start)
                goes_on_small = (has_capitals or tail) and mark.isascii() and _LOWER_CASE.match(paragraph, start)
                if not (is_speech or goes_on_small):
                    yield start

    def _period_ends(self, word: str, following: str) -> bool:
        """Whether Punkt ends a sentence at the period of `word`, given the word that follows it."""
        split = self._lang_vars.word_tokenize
        first, *_ = self._annotate_tokens(map(PunktToken, split(word)[-1:] + split(following)[:1]))
        return bool(first.sentbreak)


def _is_abbreviated(before: str, first: str) -> bool:
    """Whether the period between the text `before` it and the character `first` ends a built-in abbreviation."""
    word = before[-7:].rpartition(" ")[2].lstrip("\"'“‘«([_*—-")
    if word == "St":
        return bool(marks.SAINT.search(before))
    if word in marks.BEFORE_A_NUMBER:
        return first.isdigit()
    if word in marks.ABBREVIATIONS:
        return first.islower()
    return word in marks.TITLES and word != "v"
