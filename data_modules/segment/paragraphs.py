"""The paragraphs of a text in each layout. A boundary never depends on later text.

All functions take the lines that `clean_lines` gives, so a blank line is an empty string.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, pairwise
from typing import Any

import regex

from data_modules.segment.document import Kind, Notes, Paragraph
from data_modules.settings import Layout

SEPARATOR = "\n\n"
UNBALANCED = "Python files with unbalanced brackets"


def cut_paragraphs(lines: list[str], layout: Layout, notes: Notes) -> list[Paragraph]:
    """The paragraphs of a text. docs/corpora.md has a table of the layouts."""
    match layout:
        case "blank_lines":
            return between_blank_lines(lines)
        case "lines":
            return [Paragraph([line.strip() + SEPARATOR], "unsplit") for line in lines if line]
        case "indented":
            return between_blank_lines(_with_blank_lines_at_indents(lines))
        case "wikitext":
            return label_sections(_wikitext(lines), "=")
        case "markdown":
            return label_sections(_markdown(lines), "#")
        case "python":
            return keeping_lines(_logical_lines(lines, notes))
        case "code" | "sentence_lines":
            return keeping_lines(lines)
        case "chat":
            return keeping_lines(lines, "unsplit")


def _blocks(lines: Iterable[str]) -> list[list[str]]:
    """The runs of lines between blank lines."""
    return [list(block) for is_filled, block in groupby(lines, bool) if is_filled]


def with_line_ends(lines: list[str]) -> list[str]:
    """The lines of a paragraph, each with a newline, and the last with the separator."""
    return [line + "\n" for line in lines[:-1]] + [lines[-1].rstrip() + SEPARATOR]


def keeping_lines(lines: Iterable[str], kind: Kind = "final") -> list[Paragraph]:
    """A paragraph for each block between blank lines, with a sentence for each line."""
    return [Paragraph(with_line_ends(block), kind) for block in _blocks(lines)]


def label_sections(paragraphs: list[Paragraph], mark: str | None) -> list[Paragraph]:
    """Give each paragraph the number of its section.

    A section opens at a paragraph that begins with a heading's `mark`, unless that paragraph directly follows a
    heading. An underlined heading has no mark and is known only at its end, so its section opens at the next
    paragraph. Under the earlier rules `mark` is None, and every heading counts as marked.
    """
    section = 0
    follows_heading = True  # the first paragraph opens no further section
    opens_at_next = False
    for paragraph in paragraphs:
        is_heading = paragraph.kind == "heading"
        is_marked = paragraph.sentences[0].startswith(mark) if mark else is_heading
        if opens_at_next or (is_marked and not follows_heading):
            section += 1
        paragraph.labels["section"] = [section]
        opens_at_next = is_heading and not is_marked and not follows_heading
        follows_heading = is_heading or is_marked
    return paragraphs


# Prose

_CJK = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_FINISHED = regex.compile(r"[.…\p{Sentence_Break=STerm}](?:\p{Sentence_Break=Close}|\h»|\[\d+\])*$")


def unwrap(lines: Iterable[str]) -> str:
    """Join hard-wrapped lines: with a space, or with nothing between two CJK characters."""
    parts: list[str] = []
    for line in map(str.strip, lines):
        if parts and not (_CJK.match(parts[-1][-1]) and _CJK.match(line)):
            parts.append(" ")
        parts.append(line)
    return "".join(parts)


def between_blank_lines(lines: Iterable[str]) -> list[Paragraph]:
    """An unwrapped paragraph for each block between blank lines."""
    return [Paragraph([unwrap(block) + SEPARATOR], "unsplit") for block in _blocks(lines)]


def indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def is_finished(line: str) -> bool:
    """Whether a line ends as a sentence does."""
    return bool(_FINISHED.search(line[-12:]))


def _with_blank_lines_at_indents(lines: list[str]) -> Iterator[str]:
    """Put a blank line before each indented line, where a printed book begins a paragraph.

    The margin is the smallest indent so far. While all lines have had the same indent, that indent may be the
    margin or a paragraph's, so it begins a paragraph only after a finished sentence.
    """
    indents = set()
    for previous, line in pairwise(["", *lines]):
        if line:
            width = indent(line)
            indents.add(width)
            if width > min(indents) or (width and len(indents) == 1 and is_finished(previous)):
                yield ""
        yield line


# WikiText

_WIKI_TITLE = re.compile(r"= [^=].* =|= [^=] =")
_WIKI_SECTION = re.compile(r"= = .* = =")


def is_wikitext_title(lines: list[str], index: int) -> bool:
    """Table legends look like titles too; only a title has a blank line on both sides."""
    neighbours = lines[index - 1 : index] + lines[index + 1 : index + 2]
    return bool(_WIKI_TITLE.fullmatch(lines[index].strip())) and not any(neighbours)


def _wikitext(lines: list[str]) -> list[Paragraph]:
    """A paragraph for each line. A line that begins with `=` may turn out to be a heading, so it is one sentence."""
    paragraphs = []
    for index, line in enumerate(map(str.strip, lines)):
        if line:
            kind: Kind = "final" if line.startswith("=") else "unsplit"
            if _WIKI_SECTION.fullmatch(line) or is_wikitext_title(lines, index):
                kind = "heading"
            paragraphs.append(Paragraph([line + "\n"], kind))
    return paragraphs


# Markdown

LIST_ITEM = re.compile(r"\s*([-*+](\s|$)|\d{1,9}[.)](\s|$)|\|)")  # or a table's row
_NUMBER = re.compile(r"\s*\d{1,9}")
_SETTING = re.compile(r"""["']?[\w-]+["']? ?(:|=)( |$)""")
_FRONT_MATTER_ENDS = {"---": ("---", "..."), "+++": ("+++",)}  # by the first line: YAML and TOML


def _markdown(lines: list[str]) -> list[Paragraph]:
    """The paragraphs of Markdown, in which each list item and each table row is one unwrapped line."""
    paragraphs = markdown_blocks(without_front_matter(lines), indented_code=True)
    for paragraph in paragraphs:
        block = paragraph.sentences
        if paragraph.kind != "final":
            starts = [index for index, line in enumerate(block) if LIST_ITEM.match(line)]
            # A heading's last line is its underline, or the whole heading. A number at the very end of the text
            # may still become a list item.
            breaks_off = paragraph is paragraphs[-1] and lines[-1] and _NUMBER.fullmatch(block[-1])
            if paragraph.kind == "heading" or breaks_off:
                starts.append(len(block) - 1)
            paragraph.sentences = unwrap_items(block, starts)
    return paragraphs


def without_front_matter(lines: list[str]) -> list[str]:
    """The lines below the block of settings that a site's page may begin with."""
    start = next((index for index, line in enumerate(lines) if line), 0)
    closing_lines = _FRONT_MATTER_ENDS.get(lines[start], ())
    for end in range(start + 1, len(lines)):
        if lines[end] in closing_lines:
            settings = [line for line in lines[start + 1 : end] if line and not line.startswith("#")]
            return lines if settings and not _SETTING.match(settings[0]) else lines[end + 1 :]
    return lines


@cache
def _markdown_parser(indented_code: bool) -> Any:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").disable(["inline", "reference", "html_block"])
    return parser if indented_code else parser.disable("code")


def markdown_blocks(lines: list[str], indented_code: bool) -> list[Paragraph]:
    """Find the code and the headings with CommonMark's parser, and divide the other lines at blank lines.

    A paragraph of code is final. The other paragraphs hold their bare lines, which the caller must unwrap.
    """
    paragraphs = []
    done = 0
    for token in _markdown_parser(indented_code).parse("\n".join(lines)):
        is_heading = token.type == "heading_open" and token.level == 0
        if is_heading or token.type in ("fence", "code_block"):
            start, end = token.map
            paragraphs += [Paragraph(block, "unsplit") for block in _blocks(lines[done:start])]
            if is_heading:
                paragraphs.append(Paragraph(lines[start:end], "heading"))
            else:  # a sentence for each line, with any blank lines after it
                code = "\n".join(lines[start:end]).rstrip() + SEPARATOR
                paragraphs.append(Paragraph(re.findall(r".+\n+", code)))
            done = end
    return paragraphs + [Paragraph(block, "unsplit") for block in _blocks(lines[done:])]


def unwrap_items(block: list[str], starts: list[int]) -> list[str]:
    """Unwrap a block into one line for each item that begins at one of `starts`, and one for any prose before them."""
    edges = sorted({0, *starts, len(block)})
    return with_line_ends([unwrap(block[start:end]) for start, end in pairwise(edges)])


# Python

_STRING = r"{0}{0}{0}(?:[^\\{0}]++|\\.|{0}(?!{0}{0}))*+(?:{0}{0}{0})?|{0}(?:[^\\\n{0}]++|\\.)*+{0}?"
_PYTHON_TOKEN = re.compile(
    "|".join(map(_STRING.format, "'\""))
    + r"|#[^\n]*|\\\n|(?P<open>[(\[{])|(?P<close>[)\]}])"
    + r"|(?P<newline>\n)(?=(?P<statement>[ \t]*+(?:def|class|import|return) \w))?",
    re.S,
)


def _logical_lines(lines: list[str], notes: Notes) -> Iterator[str]:
    """Python's statements, comment lines and blank lines.

    Python's own tokenizer rejects a whole file for one error. This scanner reads on, so that an error or an
    unfinished statement never moves an earlier boundary. An unclosed bracket reaches to the next line that must be
    a statement.
    """
    source = "\n".join(lines) + "\n"
    start = 0
    depth = 0
    is_unbalanced = False
    for token in _PYTHON_TOKEN.finditer(source):
        kind = token.lastgroup  # None for a string, a comment or a continued line
        if kind == "open":
            depth += 1
        elif kind == "close" and depth:
            depth -= 1
        elif kind == "close" or (kind == "statement" and depth):
            depth = 0
            is_unbalanced = True
        elif kind and not depth:
            yield source[start : token.start()]
            start = token.end()
    if is_unbalanced or depth:
        notes.count(UNBALANCED)
    yield source[start:]
