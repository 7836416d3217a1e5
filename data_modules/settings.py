"""The settings that decide what a corpus store holds."""

import codecs
from typing import Literal

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from hrope.core.plugins import Plugin
from hrope.core.settings import Settings

Layout = Literal["blank_lines", "lines", "markdown", "python", "wikitext"]
Indexing = Literal["nested", "global"]
BUILT_IN_AXES = ("paragraph", "sentence", "token")  # the first columns of all coordinates
TOKEN_COLUMN = BUILT_IN_AXES.index("token")
SPLITS = ("train", "validation", "test")

# These say where and how fast a store is built, not what it holds.
OPERATIONAL = {"name", "path", "store", "workers", "max_document_mb"}


class CorpusSettings(Settings):
    name: str = "text"  # what folders and reports call this corpus
    source: Literal["wikitext", "hub", "text", "stdlib", "segmented"] | Plugin = "text"  # its reader
    path: str | None = None  # a file, folder or glob, which any source reads in place of its own text
    store: str | None = None  # a prepared store, in place of all the rest

    id: str | None = None  # of a data set on the Hub
    config: str | None = None  # that data set's configuration
    revision: str | None = None  # its branch or commit
    column: str | None = None  # of the text in a table; None: the one that clearly holds it
    encoding: str | None = None  # of the files; None: as they declare or appear to be

    layout: Literal["auto"] | Layout = "auto"  # what marks a paragraph; auto: by each file's type and lines
    sentences: Literal["punkt", "punkt_tab"] = "punkt"  # Punkt trained on this corpus, or NLTK's English one
    headings: Literal["paragraph", "attach", "drop"] = "paragraph"  # attach joins one to the next paragraph
    separators: Literal["keep", "drop"] = "keep"  # whether the newlines between paragraphs stay in the text

    tokenizer: str = "bpe"  # bpe trains one on this corpus; or gpt2, a Hub id or a tokenizer.json
    vocab_size: PositiveInt = 4096  # of the bpe tokenizer
    max_tokens: PositiveInt | None = None  # in the training split; None: all the text

    workers: PositiveInt | None = None  # processes that build the store; None: the cores, up to 8
    max_document_mb: PositiveFloat = 50  # a document of more million characters is refused

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError("Python knows no such encoding; try utf-8, utf-16, cp1252 or gb18030") from None

    @model_validator(mode="after")
    def _room_for_bytes(self) -> "CorpusSettings":
        if self.tokenizer == "bpe" and self.vocab_size < 257:
            raise ValueError("corpus.vocab_size must be at least 257: 256 bytes and the end-of-text token")
        return self

    def for_evaluation(self, tokenizer: str) -> "CorpusSettings":
        """This corpus under a model's own tokenizer. Only its held-out part is used, so little else is read."""
        return self.model_copy(update={"tokenizer": tokenizer, "max_tokens": self.max_tokens or 500_000})
