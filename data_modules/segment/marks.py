"""Where a sentence ends, in any script. A boundary depends on nothing after the next sentence's first character."""

import re
from collections.abc import Container, Iterator

import regex

OTHER_MARK = r"[[\p{Sentence_Break=STerm}།\u037e．]--[!?]]"  # the marks that need no space after them
CITATION = r" ?\[(?:\^\w{1,20}|\d[\d,–\- ]{0,20}|\p{Ll}|(?:note|nb) \d+|\w+ needed)\]|[⁰¹²³⁴-⁹†‡]"
_CLOSER = rf"{CITATION}|\h?[\p{{Pe}}\p{{Pf}}]|[*_]"  # French and WikiText put a space before a closing quote
# The `marks` that can end a sentence, the `tail` of quotes, brackets and citations after them, and any whitespace.
_END = regex.compile(
    rf"(?P<marks>[.!?]++|;(?<=\p{{Greek}};))(*SKIP)(?P<tail>(?:{_CLOSER}|\p{{Sentence_Break=Close}}){{0,20}}+)\s++"
    rf"|(?P<marks>{OTHER_MARK}(?:{OTHER_MARK}|[!?])*+)(*SKIP)(?P<tail>(?:{_CLOSER}){{0,20}}+)\s*+(?<!\d．)",
    regex.V1,
)
# The end of a sentence after which `sentence_starts` can cut although no space follows.
ENDS_TIGHTLY = regex.compile(
    rf"{OTHER_MARK}(?:[!?]|{_CLOSER}|\h?\p{{Sentence_Break=Close}})*+\Z", regex.V1 | regex.REVERSE
)
_CANNOT_BEGIN = regex.compile(rf"[\p{{Pe}}\p{{Pf}}\[,;:.!?，、；：،]|{OTHER_MARK}", regex.V1)
NUMBERING = re.compile(r"[*_]*\d{1,3}\.")  # the number of a list item, at the start of a paragraph
_CAPITAL = regex.compile(r"\p{Lu}|\Z")

_QUOTE = re.compile("([\"“”„])|([«»])|(')")  # a group for each kind, since one kind can stand within another
_BEFORE_A_CLOSING_QUOTE = regex.compile(r"[\p{Cased}\d.,!?]")

# Punkt learns abbreviations only from a corpus that is large enough, so the common English ones are built in.
_BEFORE_A_NAME = "Mr Mrs Ms Mx Messrs Dr Drs Prof Rev Fr Hon Capt Col Gen Lt Maj Sgt Cpl Adm Cmdr Gov Sen Rep Pres Mt"
TITLES = {*_BEFORE_A_NAME.split(), "Mme", "Mlle", "Mgr", "Hr", "Sra", "Dra", "e.g", "i.e", "cf", "v", "vs"}
BEFORE_A_NUMBER = "Fig Figs Eq No Nr Vol Art Abs p pp Jan Feb Aug Sept Oct Nov Dec".split()  # noqa: SIM905
ABBREVIATIONS = {*BEFORE_A_NUMBER, "al", "etc", "approx", "Inc", "Ltd", "Co", "Corp", "Jr", "Sr", "St"}
_INITIALS = regex.compile(r"(?:\p{Lu}\.-?)*\p{Lu}(?<!^I)|\p{Ll}")
_DOTTED = regex.compile(r"(?:\p{L}{1,2}\.)+\p{L}{1,2}")  # such as "a.m"
SAINT = regex.compile(r"(?<!\p{Ll} [\p{Lu}\d]\w* )St\Z")  # and not a street, as in "on Mill St."
LONGEST_WORD = 100
ORDINAL = "##"  # stands for any number of one or two digits, after which German writes a period


def bare(word: str) -> str:
    """A word without the quotes, brackets and dashes that lead up to it."""
    return word.rpartition("—")[2].lstrip("\"'“‘„«([_*-")


def word_type(word: str) -> str:
    """The form in which the learned lists hold a word."""
    return ORDINAL if word.isdecimal() and len(word) <= 2 else word.lower()


def sentence_starts(paragraph: str, abbreviations: Container[str], titles: Container[str]) -> Iterator[int]:
    """Where sentences begin, after the first.

    One of the `abbreviations` ends no sentence before a small letter or a digit, and one of the `titles` never does.
    """
    text = _quotes_as_brackets(paragraph)
    numbering = NUMBERING.match(paragraph)
    first_capital = next(_CAPITAL.finditer(text)).start()  # before any capital, a small letter says nothing
    for end in _END.finditer(text, numbering.end() if numbering else 0):
        marks, tail = end.group("marks", "tail")
        start = end.end()
        if start == len(text) or _CANNOT_BEGIN.match(text, start):
            continue
        first = text[start]
        if not marks.isascii():
            goes_on = bool(tail) and first in "とっ"  # Japanese for "that", after a quotation
        elif tail or marks[-1] != ".":
            goes_on = (first.islower() and (bool(tail) or first_capital < start)) or first in "—–"
        elif marks != ".":  # an ellipsis
            goes_on = not first.isupper()
        else:
            before = paragraph[max(end.start() - LONGEST_WORD, 0) : end.start()]
            goes_on = _is_abbreviated(before, first, abbreviations, titles)
        if not goes_on:
            yield start


def _is_abbreviated(before: str, first: str, abbreviations: Container[str], titles: Container[str]) -> bool:
    """Whether the period between the text `before` it and the character `first` only ends an abbreviation."""
    word = bare(before.rpartition(" ")[2])
    if not word:  # a period that stands alone, as in WikiText or in ". . ."
        return first.islower()
    if word in TITLES or word_type(word) in titles or _INITIALS.fullmatch(word):
        return True
    if first.islower() or first.isdigit() or first == "(":
        return word in ABBREVIATIONS or word_type(word) in abbreviations or bool(_DOTTED.fullmatch(word))
    return word == "St" and bool(SAINT.search(before))


def _quotes_as_brackets(paragraph: str) -> str:
    """Replace each opening quote by `{` and each closing one by `}`, judging only by the text before it."""
    opened: dict[int | None, str] = {}  # for each kind of quote that is open, the character after it

    def bracket(quote: re.Match[str]) -> str:
        previous = paragraph[quote.start() - 1] if quote.start() else " "
        inside = opened.pop(quote.lastindex, "")
        if previous.isspace():  # only a quote that opened before a space closes after one
            opens = quote[0] in "“„«" or not inside.isspace()
        else:
            may_open = quote[0] in "“„«" or (quote[0] in "\"'" and not inside)
            opens = may_open and not _BEFORE_A_CLOSING_QUOTE.match(previous)
        if opens:
            opened[quote.lastindex] = paragraph[quote.end() : quote.end() + 1]
        return "{" if opens else "}"

    return _QUOTE.sub(bracket, paragraph)
