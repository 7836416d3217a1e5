"""Notice what a plain text file holds in place of prose: a table, subtitles or code."""

from collections import Counter

from data_modules.segment.document import Notes
from data_modules.segment.markup import SUBTITLE_ADVICE, are_subtitles
from data_modules.settings import Layout
from data_modules.sources import code
from data_modules.sources.tables import format_of_table
from hrope.core.errors import HropeError

RARE = 0.1  # below this share of a corpus's texts, an odd one is read like the rest


class PlainFiles:
    """The plain text files of one corpus. A crawl always has a few odd ones, which must not stop it."""

    def __init__(self, notes: Notes) -> None:
        self.notes, self.kinds = notes, Counter[str]()

    def layout_of(self, text: str, name: str) -> Layout | None:
        """The layout of code, or None for prose. Tables and subtitles are refused."""
        if are_subtitles(text):
            kind, advice = "subtitles", SUBTITLE_ADVICE
        elif extension := format_of_table(text):
            kind, advice = "a table", f"Give it the extension {extension}, so that only the text's column is read."
        elif code.is_code(text):
            kind, advice = "source code", "Give it its language's extension."
        else:
            kind = advice = ""
        self.kinds[kind] += 1
        if kind and self.kinds[kind] < RARE * self.kinds.total():
            if not self.notes.counts[what := f"files read as prose that look like {kind}"]:
                self.notes.warn(f"{name} was read as prose, but looks like {kind}. {advice}")
            self.notes.count(what)
        elif kind == "source code":
            return "code"
        elif kind:
            raise HropeError(f"{name} looks like {kind}. {advice} To read it as it is, give corpus.layout=lines.")
        return None
