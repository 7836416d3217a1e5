"""Tell source code from prose: by a file's name, by the other cells of a row, or by its lines."""

import re
from collections.abc import Mapping
from typing import Any

import regex

_EXTENSIONS = """
    c h cc cpp cxx c++ hh hpp hxx cu cuh m mm d rs go zig nim swift java kt kts scala groovy gradle cs fs fsx vb vbs
    js jsx mjs cjs ts tsx mts vue svelte coffee dart elm css scss sass less php rb rake pl pm lua tcl r jl sas
    py pyi pyx pyw sh bash zsh fish ps1 bat cmd awk vim sql graphql proto tf nix cmake mk hs ml mli sml erl hrl ex exs
    clj cljs cljc lisp el scm rkt lean agda idr f f77 f90 f95 f03 for pas adb ads cob cbl asm s v sv vhd vhdl sol
    glsl hlsl wgsl cr hx gd
"""
_LANGUAGES = """
    c c++ c# python java javascript typescript go rust ruby php perl lua r julia scala kotlin swift dart haskell ocaml
    erlang elixir clojure lisp scheme fortran matlab sql shell bash powershell assembly css cpp csharp
"""
_SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS.split())
_FILE_NAMES = ("makefile", "dockerfile", "rakefile", "cmakelists.txt")
_LANGUAGE_NAMES = set(_LANGUAGES.split())
NAMING_COLUMN = re.compile(r".*(path|file|file_?name|lang|language)", re.I)

_SAMPLE_CHARS = 6000
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|\?xml)", re.I)
_ENCLOSED = re.compile(r"^ */\*.*?(\*/|\Z)|^ *```.*?(```|\Z)", re.M | re.S)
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
    name = name.lower().rpartition("/")[2]
    return name.endswith(_SUFFIXES) or name in _FILE_NAMES


def names_code(row: Any, columns: list[str]) -> bool:
    """Whether one of these cells is the name of a source file or of a programming language."""
    names = (name for name in map(row.get, columns) if isinstance(name, str)) if isinstance(row, Mapping) else ()
    return any(is_code_file(name) or name.lower() in _LANGUAGE_NAMES for name in names)


def _share_of_symbols(text: str) -> float:
    return sum(map(text.count, "=({;_$<")) / max(len(text), 1)


def _lines(text: str) -> tuple[list[str], int]:
    """The lines that are neither comments nor Markdown's fenced code, and how many of them are statements."""
    stripped = (line.strip()[:200] for line in _ENCLOSED.sub("", text).split("\n"))
    lines = [line for line in stripped if line and not _COMMENT.match(line)]
    return lines, sum(map(bool, map(_STATEMENT.match, lines)))


def is_code(text: str) -> bool:
    """Whether its first lines alone show that a text is code."""
    if _share_of_symbols(text := text[:_SAMPLE_CHARS]) < 0.01 or _WEB_PAGE.match(text):  # most prose ends here
        return False
    lines, statements = _lines(text)
    return statements >= max(2, len(lines) / 3)


def is_prose(text: str) -> bool:
    """Whether a text is plainly prose, whatever it is called: `news.pl` may be Polish, and not Perl."""
    if _share_of_symbols(text[: 10 * _SAMPLE_CHARS]) > 0.015 or text.startswith(("#!", "/*", "//")):
        return False
    lines, statements = _lines(text[:_SAMPLE_CHARS])
    in_sentences = sum(len(line) for line in lines if _PROSE.match(line))
    return 20 * statements < len(lines) and 2 * in_sentences > sum(map(len, lines))
