"""Tell what a text is by its name or its lines: the layout of prose, or code, a table, subtitles or markup."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import mode
from typing import NamedTuple

import regex

from data_modules.segment import clean_lines
from data_modules.segment.document import Notes
from data_modules.segment.paragraphs import indent, is_finished
from data_modules.settings import Layout


def share(items: Sequence, test: Callable) -> float:
    """The share of the items that pass a test, or 0 if there are none."""
    return sum(bool(test(item)) for item in items) / max(len(items), 1)


# The layout of prose

SAMPLE_CHARS = 200_000
_WIDEST_WRAP = 160
_SEVERAL_SENTENCES = regex.compile(
    r"[.\p{Sentence_Break=STerm}](?:\p{Sentence_Break=Close}|\[\d+\]){0,9}\s+\S|[。！？][^」』”]"
)


def _is_wrapped(line: str) -> bool:
    return len(line) <= _WIDEST_WRAP and not is_finished(line)


def detect_layout(texts: list[str], origin: str, notes: Notes) -> Layout:
    """Whether blank lines, indents or all line ends mark the paragraphs of some prose.

    The layouts disagree only where one line follows another directly, so those places decide.
    """
    before_indent = []  # the lines that an indented line follows
    before_flush = []  # the lines that a line at the margin follows
    blank_breaks = 0
    for text in texts:
        lines = clean_lines(text[:SAMPLE_CHARS].rstrip())
        margin = min(map(indent, filter(None, lines)), default=0)
        for line, following in pairwise(lines):
            if line and not following:
                blank_breaks += 1
            elif line and indent(following) > margin:
                before_indent.append(line)
            elif line:
                before_flush.append(line)
    continued = before_indent + before_flush
    if not continued:
        return "blank_lines"
    ends_before_indents = len(before_indent) > blank_breaks and share(before_indent, _is_wrapped) < 0.3
    if ends_before_indents and share(before_flush, _is_wrapped) > 0.6:
        return "indented"
    is_wrapped = share(continued, _is_wrapped) > 0.6
    if not blank_breaks:
        if is_wrapped and len(continued) >= 5:
            notes.warn(
                f"{origin} has no blank lines, so each line became a paragraph, yet most lines end in "
                "mid-sentence. If it is hard-wrapped, put a blank line between its paragraphs."
            )
        return "lines"
    if is_wrapped or len(continued) < blank_breaks / 4:
        return "blank_lines"
    # One sentence a line, with blank lines between paragraphs, must not pass for one paragraph a line.
    if share(continued, _SEVERAL_SENTENCES.search) >= 0.3 or len(continued) > 15 * blank_breaks:
        return "lines"
    return "blank_lines"


# Source code

_EXTENSIONS = """
    c h cc cpp cxx c++ hh hpp hxx cu cuh m mm d rs go zig nim swift java kt kts scala groovy gradle cs fs fsx vb vbs
    js jsx mjs cjs ts tsx mts vue svelte coffee dart elm css scss sass less php rb rake pl pm lua tcl r jl sas
    py pyi pyx pyw sh bash zsh fish ps1 bat cmd awk vim sql graphql proto tf nix cmake mk hs ml mli sml erl hrl ex exs
    clj cljs cljc lisp el scm rkt lean agda idr f f77 f90 f95 f03 for pas adb ads cob cbl asm s v sv vhd vhdl sol
    glsl hlsl wgsl cr hx gd
"""
LANGUAGES = """
    c c++ c# python java javascript typescript go rust ruby php perl lua r julia scala kotlin swift dart haskell ocaml
    erlang elixir clojure lisp scheme fortran matlab sql shell bash powershell assembly css cpp csharp
""".split()  # noqa: SIM905
_SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS.split())
_FILE_NAMES = ("makefile", "dockerfile", "rakefile", "cmakelists.txt")

_CODE_SAMPLE_CHARS = 6000
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|\?xml)", re.I)
_ENCLOSED = re.compile(r"^ */\*.*?(\*/|\Z)|^ *```.*?(```|\Z)", re.M | re.S)  # long comments and fenced code
_COMMENT = re.compile(r"//|#(?!include|define|if|endif|!)|--|;|%|\(\*|\{-")
_STATEMENT = re.compile(
    r"[^\\]*[{(\[]$|[)\]}]|.*(\w\(.*\)|\)\)|[)\]][;,]|\+\+;|\w\.\w+;)$"  # brackets, calls
    r"|(?!.*\.$|[A-Z][a-z]+ .*[^;]$)([\w*&<>:]+ ){0,3}[\w.$@*\[\]'\"-]+ *(:=|::|<-|[-+*/|.]?=) *[^\s=]"  # assignments
    r"|\w+(\.\w+)*\(|\([a-z][\w-]* [^.]*$|#"
    r"|(def|class|fn|func|function|if|elif|for|while|with|except) .*[(\[_=.].*:$|(def|class|module) [\w.:]+(\(|:?$)"
    r"|(import|package|use|using|return) [\w.:*\"]+;?$|from [\w.]+ import |(end|fi|done|esac|else:?|try:|break;?)$"
    r"|(SELECT|FROM|WHERE|JOIN|GROUP BY|ORDER BY|INSERT INTO|CREATE|ALTER|DROP) .*[a-z*]|[A-Z]{2,} .*;$"
    r"|select .*(\*|\w_\w|\w\.\w|, \w+$)|(from|join) [\w.]+;?$|where \S+ [=<>]|(group|order) by \S+$|insert into \w"
)
_PROSE = regex.compile(r"\p{P}?\p{L}[^\s=;_]*+( [^\s=_]++){5}|.*[\p{L}\p{Pe}]\p{Sentence_Terminal}\p{P}?$|\p{Lo}{5}")


def is_code_file(name: str) -> bool:
    """Whether a file's name or extension belongs to a programming language."""
    name = name.lower().rpartition("/")[2]
    return name.endswith(_SUFFIXES) or name in _FILE_NAMES


def _share_of_symbols(text: str) -> float:
    return sum(map(text.count, "=({;_$<")) / max(len(text), 1)


def _telling_lines(text: str) -> list[str]:
    """The first lines of a text that are neither blank, nor comments, nor Markdown's fenced code."""
    lines = (line.strip()[:200] for line in _ENCLOSED.sub("", text[:_CODE_SAMPLE_CHARS]).split("\n"))
    return [line for line in lines if line and not _COMMENT.match(line)]


def is_code(text: str) -> bool:
    """Whether the first lines alone show that a text is code: a third of them, and at least two, are statements."""
    if _share_of_symbols(text[:_CODE_SAMPLE_CHARS]) < 0.01 or _WEB_PAGE.match(text):  # most prose ends here
        return False
    lines = _telling_lines(text)
    statements = list(filter(_STATEMENT.match, lines))
    return len(statements) >= max(2, len(lines) / 3)


def is_prose(text: str) -> bool:
    """Whether a text is plainly prose, whatever it is called: `news.pl` may be Polish, and not Perl."""
    if _share_of_symbols(text[: 10 * _CODE_SAMPLE_CHARS]) > 0.015 or text.startswith(("#!", "/*", "//")):
        return False
    lines = _telling_lines(text)
    in_sentences = sum(len(line) for line in lines if _PROSE.match(line))
    return share(lines, _STATEMENT.match) < 0.05 and 2 * in_sentences > sum(map(len, lines))


# Tables

# A line of column names, with no space after its delimiter.
_NAMES = re.compile(r'^"?(?:\w[\w .-]{0,30})?"?(?:([,;|])"?[^\W\d][\w .-]{0,30}"?)+$', re.M)
_LIST_MARK = re.compile(r"\W*|\S{1,8}[.)]|.*:")  # what an indent, a list or a transcript has before a tab


def format_of_table(text: str) -> str | None:
    """The extension for a text that is a table: its cells stand between tabs, or below a line of names."""
    head = text[:20_000]
    if "\t" in head[:500]:
        widths = [0 if _LIST_MARK.fullmatch(row[0]) else len(row) for row in _filled_rows(head, "\t")]
        if widths and _have_width(widths, mode(widths)):
            return ".tsv"
    if names := _NAMES.search(head, 0, 500):
        widths = [len(row) for row in _filled_rows(head[names.start() :], names[1])]
        if _have_width(widths, widths[0]):
            return ".csv"
    return None


def _filled_rows(text: str, delimiter: str) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(text), delimiter=delimiter) if "".join(row).strip()]


def _have_width(widths: list[int], width: int) -> bool:
    """Whether nearly all rows have that many cells, apart from a title of up to four rows."""
    if width < 2 or width not in widths[:5]:
        return False
    below_title = len(widths) - widths.index(width)
    return widths.count(width) >= max(2, 0.9 * below_title)


# Subtitles and markup

PAGE_BREAKS = (
    "Some texts have page breaks (form feeds), as text from a PDF does. Page numbers and running heads stay in the "
    "text, and a paragraph that spans two pages may be cut in two. Remove them first if that matters."
)

_PANDOC = "Convert it to Markdown first: `pandoc -f {} -t gfm-raw_html -o <name>.md <file>`.".format


class Markup(NamedTuple):
    """A kind of file that hrope does not parse. An extension gives it away, or a sign among its first characters."""

    name: str
    extensions: str
    sign: str
    fix: str
    is_prose: bool = False  # then it is read with a warning, and else it is refused


_MARKUPS = (
    Markup(
        "subtitles",
        ".srt .vtt .sbv .sub .ass .ssa",
        r"\A(?s:.{0,150}?)^\s*([\d:]{4,8}[.,]\d{1,3}( *--> *|,)[\d:]{4,8}[.,]\d|WEBVTT$|\[Script Info]|\{\d+}\{\d+})",
        "Remove the numbers and timestamps, and put a blank line between paragraphs.",
    ),
    Markup(
        "a wiki's XML", "", r"<mediawiki\b|\A\s*<page>", "Run wikiextractor on it, and name the folder that it writes."
    ),
    Markup("HTML", ".html .htm .xhtml", r"(?i:\A\s*<(!doctype html|html|body)\b|</p>\s*<p\b)", _PANDOC("html"), True),
    Markup(
        "XML or HTML", ".xml", r"\A\s*<(\?xml|(\w\w+)( [^<>]*)?>\s*<\w(?s:.*)</\w\w)", "Take the text out of its tags."
    ),
    Markup("a notebook", ".ipynb", r'\A\s*\{\s*"(cells|nbformat)"\s*:', _PANDOC("ipynb")),
    Markup(
        "JSON",
        "",
        r'\A(.*\n)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:',
        "Put the rows into a .jsonl file, with no other line above them.",
    ),
    Markup("RTF", ".rtf", r"\A\{\\rtf", _PANDOC("rtf")),
    Markup("LaTeX", ".tex .latex", r"^\\(documentclass|begin\{document\}|section\{)", _PANDOC("latex"), True),
    Markup("reST", ".rst .rest", r"^\.\. [\w-]+::", _PANDOC("rst"), True),
    Markup("wiki markup", ".wiki .mediawiki", r"\[\[[^][|\n]+\|[^][\n]+]]|^\{\{Infobox", _PANDOC("mediawiki"), True),
)
MARKUP_OF_EXTENSION = {extension: markup for markup in _MARKUPS for extension in markup.extensions.split()}


def markup_of(text: str) -> Markup | None:
    """The first kind of markup of which a text shows a sign."""
    return next((markup for markup in _MARKUPS if re.search(markup.sign, text[:5000], re.M)), None)


def warn_of_extension(extension: str, what_happened: str, notes: Notes) -> None:
    """Warn if files of this type are markup that hrope does not parse."""
    if markup := MARKUP_OF_EXTENSION.get(extension):
        notes.warn(f"{what_happened}: hrope does not parse {markup.name}. {markup.fix}")


def warn_of_markup(texts: list[str], notes: Notes) -> None:
    """Warn if the texts that one file or stream begins with are mostly markup, or hold page breaks or markers."""
    found = [markup_of(text) for text in texts[:100] if text]
    if found and (markup := mode(found)):
        notes.warn(f"Some texts keep their markup: hrope does not parse {markup.name}. {markup.fix}")
    if any("\f" in text for text in texts):
        notes.warn(PAGE_BREAKS)
    if share(texts, lambda text: "<|endoftext|>" in text) > 0.5:
        notes.warn("Some texts hold <|endoftext|>, which stays text. It ends a document only in a plain text file.")
