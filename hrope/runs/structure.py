"""Find the documents, paragraphs and sentences in a text that grows token by token, without looking ahead.

The segmenter reads whole texts, and a later character can change its mind: a code fence shows only at its third
backtick. So it is given a text that ends at a token, and decides about that token alone.
"""

import re
from functools import lru_cache

import numpy as np

from data_modules.settings import Layout
from data_modules.store.encoder import Encoder
from data_modules.store.stream import TokenStream
from data_modules.store.tokens import token_texts

_WORD = re.compile(r" ?[^\W_]+|,")  # no sentence begins between two such tokens, so the segmenter is not asked
_READ_INDENTS = ("indented", "markdown")  # these layouts can be reread only from a paragraph that has no indent


class GrowingText:
    """Tokens that come one at a time, each of which gets its sentence and paragraph for good.

    As in training, an end-of-text token is the last of its sentence, and a document begins after it. The segmenter
    rereads only from the paragraph before the current one, so a token's cost does not grow with the text.
    """

    def __init__(self, encoder: Encoder, layout: Layout, axes: list[str], end_of_text: int) -> None:
        """`axes` are the corpus's further axes."""
        self.encoder = encoder
        self.layout = layout
        self.end_of_text = end_of_text
        self.tokens: list[int] = []
        self._documents: list[int] = []  # where each document starts; likewise the next two
        self._paragraphs: list[int] = []
        self._sentences: list[int] = []
        self._restarts: list[int] = []  # the paragraphs of this document from which the segmenter can read
        self._labels: dict[str, list[int]] = {axis: [] for axis in axes}  # each sentence's label on a further axis

    def begin_with(self, document: TokenStream) -> None:
        """Start from a document whose boundaries are known."""
        self.tokens = document.tokens.tolist()
        self._documents = [0]
        self._paragraphs = document.paragraph_starts.tolist()
        self._sentences = document.sentence_starts.tolist()
        self._restarts = [0, *filter(self._can_restart, self._paragraphs[1:])]
        self._labels = {axis: document.labels[axis].tolist() for axis in self._labels}

    @property
    def stream(self) -> TokenStream:
        tokens = np.array(self.tokens, np.int32)
        documents, paragraphs, sentences = map(np.array, (self._documents, self._paragraphs, self._sentences))
        labels = {axis: np.array(values) for axis, values in self._labels.items()}
        return TokenStream(tokens, documents, paragraphs, sentences, labels, 0 * tokens)

    def append(self, token: int) -> None:
        at = len(self.tokens)
        self.tokens.append(token)
        if at == 0 or self.tokens[at - 1] == self.end_of_text:
            self._restarts = []
            for starts in (self._documents, self._paragraphs, self._sentences, self._restarts):
                starts.append(at)
            for values in self._labels.values():
                values.append(0)
        elif token != self.end_of_text and not all(_WORD.fullmatch(self._text(each)) for each in (at - 1, at)):
            self._place(at)

    def _place(self, at: int) -> None:
        """Decide whether the token `at` begins a paragraph or a sentence. A boundary that shows late begins here."""
        start = self._restarts[-2:][0]
        paragraph, sentences, labels = _segment(self.encoder, self.layout, tuple(self.tokens[start:]))
        opens_paragraph = start + paragraph > self._paragraphs[-1]
        if opens_paragraph:
            self._paragraphs.append(at)
            if self._can_restart(at):
                self._restarts.append(at)
        if opens_paragraph or start + sentences[-1] > self._sentences[-1]:
            previous = sentences.searchsorted(self._sentences[-1] - start, side="right") - 1
            for axis, values in self._labels.items():
                rise = labels[axis][-1] - labels[axis][previous] if axis in labels else 0
                values.append(values[-1] + rise)
            self._sentences.append(at)

    def _can_restart(self, at: int) -> bool:
        """Whether the segmenter can begin to read at the paragraph that starts with the token `at`."""
        is_flush = self._text(at - 1).endswith("\n") and bool(self._text(at)[:1].strip())
        return is_flush or self.layout not in _READ_INDENTS

    def _text(self, at: int) -> str:
        return self.encoder.tokenizer.decode([self.tokens[at]], skip_special_tokens=False)


@lru_cache(maxsize=2**15)  # generation, and the answers to one question, repeat the same beginnings
def _segment(
    encoder: Encoder, layout: Layout, tokens: tuple[int, ...]
) -> tuple[int, np.ndarray, dict[str, np.ndarray]]:
    """Return where the last paragraph starts, where each sentence does, and the sentences' further labels."""
    ids = list(tokens)
    found = encoder.structure_of(ids, "".join(token_texts(encoder.tokenizer, ids)), layout)
    return found.paragraph_starts[-1], found.sentence_starts, found.labels
