"""What stands in a text without being its prose: Project Gutenberg's wrapping, markers, page breaks and markup."""

import re

import regex

from data_modules.segment.document import Notes

# A marker between two documents. One in quotes, or with its sentence going on after it, is only mentioned.
_MARKER = r"<\|end_?of_?text\|>"
END_OF_TEXT = regex.compile(
    rf"""(?<=[.!?] ?){_MARKER}|(?<![ (][`"'“(]){_MARKER}(?![.,;:)`]| +\p{{Ll}})|^(?:</s>|<eos>)(?=\s*$)"""
)

_GUTENBERG_START = re.compile(r"^\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,500}\*{3}", re.M | re.I)
_GUTENBERG_END = re.compile(r"^(?:\*{3} ?END OF TH(?:E|IS) |End of (?:the |this )?)PROJECT GUTENBERG", re.M | re.I)
_BREAK_IN_A_SENTENCE = regex.compile(r"(?<=[\p{L},;])[^\S\f]*+\f\s*+(?=\p{Ll})")
_PAGE_BREAKS = (
    "Some texts have page breaks (form feeds), as text from a PDF does. Page numbers and running heads stay in the "
    "text, and a paragraph that spans two pages may be cut in two. Remove them first if that matters."
)

_SUBTITLE_EXTENSIONS = (".srt", ".vtt", ".sbv", ".sub", ".ass", ".ssa")
_CUE = re.compile(r"^\s*([\d:]{4,8}[.,]\d{1,3}( *--> *|,)[\d:]{4,8}[.,]\d|WEBVTT$|\[Script Info]|\{\d+}\{\d+})", re.M)
SUBTITLE_ADVICE = (
    "hrope does not read subtitles, since a cue is neither a sentence nor a paragraph. Remove the numbers and "
    "timestamps, and put a blank line between paragraphs."
)

# By pandoc's name: the extensions, and what gives it away in a text.
_UNPARSED = {
    "html": ((".html", ".htm", ".xhtml"), re.compile(r"\A\s*<(!doctype html|html|body)\b|</p>\s*<p\b", re.I)),
    "latex": ((".tex", ".latex"), re.compile(r"\n\\(documentclass|begin\{document\}|section\{)")),
    "rst": ((".rst", ".rest"), re.compile(r"\n\.\. [\w-]+::")),
}


def strip_gutenberg(text: str, notes: Notes) -> str:
    start = _GUTENBERG_START.search(text, 0, 50_000) if "***" in text else None  # far quicker than the pattern
    if start is None:
        return text
    notes.count("Project Gutenberg headers and licences removed")
    end = _GUTENBERG_END.search(text, start.end())
    return text[start.end() : end.start() if end else None]


def join_pages(text: str, notes: Notes) -> str:
    """The text without the page breaks that interrupt a sentence."""
    joined, count = _BREAK_IN_A_SENTENCE.subn(" ", text) if "\f" in text else (text, 0)
    notes.count("page breaks removed from within a sentence", count)
    if count:
        notes.warn(_PAGE_BREAKS)
    return joined


def are_subtitles(text: str) -> bool:
    return bool(_CUE.search(text, 0, 200))


def _advice(markup: str) -> str:
    command = f"pandoc -f {markup} -t gfm-raw_html -o <name>.md <file>"
    return f"hrope does not parse {markup} markup. Convert it to Markdown first: `{command}`."


def warn_of_extension(extension: str, what_happened: str, notes: Notes) -> None:
    """Warn if files of this type are markup that hrope does not parse."""
    if extension in _SUBTITLE_EXTENSIONS:
        notes.warn(f"{what_happened}: {SUBTITLE_ADVICE}")
    for markup, (extensions, _) in _UNPARSED.items():
        if extension in extensions:
            notes.warn(f"{what_happened}: {_advice(markup)}")


def warn_of_markup(texts: list[str], notes: Notes) -> None:
    """Warn if most of these texts, which one file or stream begins with, are markup or hold a marker."""
    starts = ["\n" + text[:5000] for text in texts[:100] if text]
    for markup, (_, sign) in _UNPARSED.items():
        if 2 * sum(bool(sign.search(start)) for start in starts) > len(starts):
            notes.warn(f"Some texts keep their tags or commands: {_advice(markup)}")
    if 2 * sum(map(are_subtitles, texts[:100])) > len(starts):
        notes.warn(f"Some texts keep their timestamps: {SUBTITLE_ADVICE}")
    if any("\f" in text for text in texts):
        notes.warn(_PAGE_BREAKS)
    if 2 * sum("<|endoftext|>" in text for text in texts) > len(texts):
        notes.warn("Some texts hold <|endoftext|>, which stays text. It ends a document only in a plain text file.")
