"""The settings that decide what a corpus store holds."""

import codecs
from typing import Literal

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from data_modules.base import Settings
from data_modules.plugins import Plugin

Layout = Literal["blank_lines", "lines", "markdown", "python", "wikitext"]
Indexing = Literal["nested", "global"]
SPLITS = ("train", "validation", "test")

# These say where and how fast a store is built, not what it holds.
OPERATIONAL = {"name", "path", "store", "workers", "max_document_mb"}


class CorpusSettings(Settings):
    name: str = "text"
    source: Literal["wikitext", "hub", "text", "stdlib", "segmented"] | Plugin = "text"
    path: str | None = None
    store: str | None = None

    id: str | None = None
    config: str | None = None
    revision: str | None = None
    column: str | None = None
    encoding: str | None = None

    layout: Literal["auto"] | Layout = "auto"
    sentences: Literal["punkt", "punkt_tab"] = "punkt"
    headings: Literal["paragraph", "attach", "drop"] = "paragraph"
    separators: Literal["keep", "drop"] = "keep"

    tokenizer: str = "bpe"
    vocab_size: PositiveInt = 4096
    max_tokens: PositiveInt | None = None

    workers: PositiveInt | None = None
    max_document_mb: PositiveFloat = 50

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
