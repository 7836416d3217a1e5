"""What stands in a text without being its prose: Project Gutenberg's wrapping, end-of-text markers and markup."""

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

# By pandoc's name: the extensions, and what gives it away in a text.
_UNPARSED = {
    "html": ((".html", ".htm", ".xhtml"), re.compile(r"\A\s*<(!doctype html|html|body)\b|</p>\s*<p\b", re.I)),
    "latex": ((".tex", ".latex"), re.compile(r"\n\\(documentclass|begin\{document\}|section\{)")),
    "rst": ((".rst", ".rest"), re.compile(r"\n\.\. [\w-]+::")),
}


def strip_gutenberg(text: str, notes: Notes) -> str:
    start = _GUTENBERG_START.search(text, 0, 50_000)
    if start is None:
        return text
    notes.count("Project Gutenberg headers and licences removed")
    end = _GUTENBERG_END.search(text, start.end())
    return text[start.end() : end.start() if end else None]


def _advice(markup: str) -> str:
    command = f"pandoc -f {markup} -t gfm-raw_html -o <name>.md <file>"
    return f"hrope does not parse {markup} markup. Convert it to Markdown first: `{command}`."


def warn_of_extension(extension: str, what_happened: str, notes: Notes) -> None:
    """Warn if files of this type are markup that hrope does not parse."""
    for markup, (extensions, _) in _UNPARSED.items():
        if extension in extensions:
            notes.warn(f"{what_happened}: {_advice(markup)}")


def warn_of_markup(texts: list[str], notes: Notes) -> None:
    """Warn if most of these texts, which one file or stream begins with, are markup or hold a marker."""
    starts = ["\n" + text[:5000] for text in texts[:100] if text]
    for markup, (_, sign) in _UNPARSED.items():
        if 2 * sum(bool(sign.search(start)) for start in starts) > len(starts):
            notes.warn(f"Some texts keep their tags or commands: {_advice(markup)}")
    if 2 * sum("<|endoftext|>" in text for text in texts) > len(texts):
        notes.warn("Some texts hold <|endoftext|>, which stays text. It ends a document only in a plain text file.")
