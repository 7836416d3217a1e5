"""From paragraphs to tokens that know their sentence and paragraph.

A text is tokenised whole. Each token then joins the sentence of its anchor, which is its first visible character.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from tokenizers import Tokenizer

from data_modules.segment import find_paragraphs, unify_line_ends
from data_modules.segment.document import Document, Notes, Paragraph, RawDocument, arrange_headings, arrange_separators
from data_modules.segment.sentences import SentenceSplitter, train_punkt
from data_modules.settings import Layout
from data_modules.store.stream import TokenStream
from data_modules.store.tokens import (
    WordCache,
    chunks,
    find_sentences,
    splits_at_words,
    text_with_offsets,
    tokens_with_offsets,
)
from hrope.core.errors import HropeError, unknown_choice

TOKENIZER_FILE = "tokenizer.json"
PUNKT_FILE = "punkt.json"
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # U+3000 is the last space
# Chinese characters and most of Hangul: all characters with the same first byte can begin a sentence.
_KNOWN_BY_ITS_FIRST_BYTE = re.compile("[\u4000-\u9fff\ub000-\ud7ff]")


class _Tokens(NamedTuple):
    """The tokens of a text, with a value for each token in each array."""

    ids: np.ndarray
    anchors: np.ndarray
    whole: np.ndarray  # how many characters are complete after the token
    sizes: np.ndarray  # in bytes


@dataclass(eq=False)  # hashed by identity, since an encoder is a key of caches
class Encoder:
    """Turns text into tokens with coordinates, by the tokenizer and sentence splitter of the store in `folder`."""

    folder: Path
    headings: str
    separators: str

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / TOKENIZER_FILE))
        tokenizer.encode_special_tokens = True  # a literal <|endoftext|> stays text
        return tokenizer

    @cached_property
    def _tokens_with_offsets(self) -> Callable[[str], np.ndarray]:
        if splits_at_words(self.tokenizer):
            return WordCache(self.tokenizer).tokens_with_offsets
        return partial(tokens_with_offsets, self.tokenizer)

    @cached_property
    def _splitter(self) -> SentenceSplitter:
        return SentenceSplitter(json.loads((self.folder / PUNKT_FILE).read_bytes()))

    @property
    def looks_ahead(self) -> bool:
        """Whether a token's coordinates can depend on later text, as they can in stores cut by rules 1 and 2."""
        return self._splitter.rules < 3

    def segment(self, document: Document) -> Document:
        """Split the prose into sentences and apply the heading policy."""
        paragraphs = [self._splitter.split_paragraph(paragraph, document.layout) for paragraph in document.paragraphs]
        return arrange_headings(replace(document, paragraphs=paragraphs), self.headings)

    def _segment_text(self, text: str, layout: Layout) -> Document:
        if layout not in get_args(Layout):
            raise unknown_choice("layout", layout, get_args(Layout))
        return self.segment(find_paragraphs(RawDocument(text, layout, "text"), Notes(), self._splitter.rules))

    def encode_text(self, text: str, layout: Layout) -> TokenStream:
        """A user's text as one document, which ends in the text's own whitespace and not in a separator."""
        document = self._segment_text(text, layout)
        if not document.paragraphs:
            raise HropeError("There is no text to encode.")
        last = document.paragraphs[-1].sentences
        last[-1] = last[-1].rstrip() + unify_line_ends(text[len(text.rstrip()) :])
        return self.encode(document)

    def structure_of(self, tokens: list[int], text: str, layout: Layout) -> TokenStream:
        """Place tokens that are already chosen, such as a model's, in the sentences and paragraphs of their `text`."""
        if not tokens:
            raise HropeError("There is no text to encode.")
        document = self._segment_text(text, layout)
        document = replace(document, paragraphs=document.paragraphs or [Paragraph([text])])
        decoded, start, end, whole = text_with_offsets(self.tokenizer, tokens)
        first_characters = find_sentences(self.tokenizer, decoded, document.sentences)
        anchors, sizes = _anchors_and_sizes(decoded, start, end)
        return self._place(document, decoded, first_characters, _Tokens(np.array(tokens), anchors, whole, sizes))

    def encode(self, document: Document) -> TokenStream:
        """Tokenise a segmented document whole, then place each token in a sentence."""
        document = arrange_separators(document, self.separators)
        sentences = document.sentences
        text = document.text
        ends = np.cumsum([len(sentence) for sentence in sentences])
        first_characters = ends - [len(sentence.lstrip()) for sentence in sentences]

        parts = [self._tokenise(offset, piece) for offset, piece in chunks(text)]
        tokens = _Tokens(*map(np.concatenate, zip(*parts, strict=True)))
        return self._place(document, text, first_characters, tokens)

    def _tokenise(self, offset: int, text: str) -> _Tokens:
        """The tokens of a piece of text that begins at the character `offset` of its document."""
        tokens, start, end = self._tokens_with_offsets(text).T.astype(np.int64)
        anchors, sizes = _anchors_and_sizes(text, start, end)
        whole = np.maximum.accumulate(np.minimum(end, np.append(start[1:], len(text))))
        return _Tokens(tokens.astype(np.int32), anchors + offset, whole + offset, sizes)

    def _place(self, document: Document, text: str, first_characters: np.ndarray, tokens: _Tokens) -> TokenStream:
        """Place each token in a sentence of the document. Sentences begin at the `first_characters` of `text`.

        Within a paragraph, it takes a sentence's first character to see that the sentence begins. If that character
        has several tokens, the sentence begins at the last of them, or the first token would give the others away.
        """
        counts = [len(paragraph.sentences) for paragraph in document.paragraphs]
        first_tokens = tokens.anchors.searchsorted(first_characters)
        if not self.looks_ahead:
            waits = np.array([not _KNOWN_BY_ITS_FIRST_BYTE.match(text, at) for at in first_characters])
            waits[np.cumsum(counts) - counts] = False  # the first sentence of each paragraph
            completing = tokens.whole.searchsorted(first_characters, side="right")
            first_tokens = np.maximum.accumulate(np.maximum(first_tokens, completing * waits))
        sentence_of = first_tokens[1:].searchsorted(np.arange(len(tokens.ids)), side="right")

        sentence_starts = np.flatnonzero(np.diff(sentence_of, prepend=-1))
        present = sentence_of[sentence_starts]  # a token can swallow a very short sentence
        paragraph_of = np.repeat(np.arange(len(counts)), counts)[present]
        paragraph_starts = sentence_starts[np.diff(paragraph_of, prepend=-1) > 0]
        labels = {
            axis: np.concatenate([paragraph.sentence_labels(axis) for paragraph in document.paragraphs])[present]
            for axis in document.axes
        }
        return TokenStream(tokens.ids, np.zeros(1, np.int64), paragraph_starts, sentence_starts, labels, tokens.sizes)


def _anchors_and_sizes(text: str, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's anchor, and the bytes of text that the token adds."""
    codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
    visible = np.append(np.flatnonzero(~_IS_SPACE.take(codes, mode="clip")), len(text))
    first_visible = visible[np.searchsorted(visible, start)]
    anchors = np.maximum.accumulate(np.where(first_visible < end, first_visible, start))

    bytes_before = np.cumsum(np.append(0, 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, side="right")))
    reached = np.maximum.accumulate(end)
    reached[-1:] = len(text)  # some tokenizers drop trailing whitespace
    return anchors, np.diff(bytes_before[reached], prepend=0).astype(np.int32)


def untrained_encoder(tokenizer: Tokenizer) -> Encoder:
    """An encoder for a model without a corpus. It knows only the built-in abbreviations."""
    encoder = Encoder(Path(), headings="paragraph", separators="keep")
    encoder.tokenizer = tokenizer
    encoder._splitter = SentenceSplitter(train_punkt(""))
    return encoder
