"""Rules 2: where a sentence may end, in any script, and when it goes on all the same."""

from collections.abc import Callable, Iterator

import regex

_OTHER_MARK = r"[[\p{Sentence_Break=STerm}།\u037e．]--[!?]]"  # these need no space after them
_CITATION = r" ?\[(?:\^\w{1,20}|\d[\d,–\- ]{0,20}|\p{Ll}|(?:note|nb) \d+|\w+ needed)\]|[⁰¹²³⁴-⁹†‡]"
_CLOSER = r"""[\p{Sentence_Break=Close}*_]|\h[\p{Pf}\p{Pe}"']"""  # French puts a space before »
# Before a space, any quote closes. Without one, Chinese quotes say which they are; for straight ones see below.
_TIGHT_CLOSER = r"[\p{Pe}\p{Pf}]"
_END = regex.compile(
    rf"(?P<marks>[.!?]++|{_OTHER_MARK}(?:{_OTHER_MARK}|[!?])*+|;(?<=\p{{Greek}};))(*SKIP)"
    rf"(?:(?P<tail>(?:{_CITATION}|{_CLOSER}){{0,20}})\s++|(?<![.!?;]|\d．)(?P<tight>{_TIGHT_CLOSER}*+))",
    regex.V1,
)

_NUMBERING = regex.compile(r"[*_]*\d{1,3}\.")  # that a paragraph opens with
_CANNOT_BEGIN = regex.compile(r"[\p{Pf}\p{Pe}]*(?:[,;，、；：،]|:\s|[.!?](?!\w))")
_LOWER_CASE = regex.compile(r"(?:[—–] ?)?\p{Ll}")
_SAID = "said|asked|replied|answered|cried|shouted|whispered|exclaimed|called|demanded"
_DIALOGUE_TAG = regex.compile(rf"(?:\p{{Lu}}[\w.]* ){{1,2}}(?:{_SAID})(?: \w+ly)?[.,]|と|って")

# Punkt learns abbreviations only from a corpus that is large enough. These are known without it.
_BEFORE_A_NAME = "Mr Mrs Ms Mx Messrs Dr Drs Prof Rev Fr Hon Capt Col Gen Lt Maj Sgt Cpl Adm Cmdr Gov Sen Rep Pres Mt"
_NEVER_LAST = {*_BEFORE_A_NAME.split(), "Mme", "Mlle", "Mgr", "Hr", "Sra", "Dra", "e.g", "i.e", "cf", "vs"}
_MONTHS = {"Jan", "Feb", "Aug", "Sept", "Oct", "Nov", "Dec"}
_BEFORE_A_NUMBER = {"Fig", "Figs", "Eq", "No", "Nr", "Vol", "Art", "Abs", "p", "pp", *_MONTHS}
_BEFORE_A_SMALL_LETTER = {"al", "etc", "approx", "Inc", "Ltd", "Co", "Corp", "Jr", "Sr"}
_SAINT = regex.compile(r"(?<!\p{Ll} [\p{Lu}\d]\w* )St\Z")  # and not a street, as in "on Mill St."
_LONGEST_WORD = 100


def sentence_starts(paragraph: str, period_ends: Callable[[str, str], bool]) -> Iterator[int]:
    """Where sentences begin, after the first. `period_ends(word, next_word)` tells a full stop from an abbreviation."""
    cased = not paragraph.islower()  # in a text without capitals, a small letter says nothing
    numbering = _NUMBERING.match(paragraph)
    quotes = dict.fromkeys("\"'", (0, 0))  # how far each straight quote has been counted, and its count
    for end in _END.finditer(paragraph, numbering.end() if numbering else 0):
        marks, tail, start = end["marks"], end["tail"] or end["tight"], end.end()
        if end["tight"] is not None and (quote := paragraph[start : start + 1]) in quotes:  # it closes if one is open
            counted, count = quotes[quote]
            quotes[quote] = start, count + paragraph.count(quote, counted, start)
            tail, start = (quote, start + 1) if quotes[quote][1] % 2 else (tail, start)
        if start == len(paragraph) or _CANNOT_BEGIN.match(paragraph, start):
            continue
        if marks[-1] == ".":
            before = paragraph[max(end.start() - _LONGEST_WORD, 0) : end.start()]
            following = paragraph[start : start + _LONGEST_WORD].split(maxsplit=1)[0]
            if _goes_on(before, following) if not tail else cased and following[0].islower():
                continue
            word = before.rpartition(" ")[2] + marks
            if period_ends(word, following) or (tail and period_ends(word, tail[0])):
                yield start
        elif not (tail and _DIALOGUE_TAG.match(paragraph, start)) and not (
            (cased or tail) and marks.isascii() and _LOWER_CASE.match(paragraph, start)
        ):
            yield start


def _goes_on(before: str, following: str) -> bool:
    """Whether the text `before` a period ends in a title, or another abbreviation that no sentence ends in."""
    word = before[-7:].rpartition(" ")[2].lstrip("\"'“‘«([_*—-")
    if word in _BEFORE_A_NUMBER:
        return following[0].isdigit()
    if word in _BEFORE_A_SMALL_LETTER:
        return following[0].islower()
    return word in _NEVER_LAST or (word == "St" and bool(_SAINT.search(before)))
