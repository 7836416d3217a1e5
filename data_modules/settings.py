"""The settings that decide what a corpus store holds."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from hrope.core.plugins import Plugin
from hrope.core.settings import Fraction, Settings

Layout = Literal["blank_lines", "lines", "indented", "markdown", "python", "wikitext", "code", "chat", "sentence_lines"]
CODE_LAYOUTS = ("python", "code")
Indexing = Literal["nested", "global"]
Workers = Annotated[PositiveInt, Field(le=1024)]
BUILT_IN_AXES = ("paragraph", "sentence", "token")  # the first columns of all coordinates
TOKEN_COLUMN = BUILT_IN_AXES.index("token")
DOCUMENT = "document"  # a further axis that every corpus has. It counts up at each packed document
SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {  # what files and data sets call them
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}

# These say where and how a store is built. They do not tell one corpus from another.
OPERATIONAL = {"name", "path", "store", "workers", "max_document_mb"}


class CorpusSettings(Settings):
    name: str = "text"  # what folders and reports call this corpus
    source: Literal["wikitext", "hub", "text", "stdlib", "segmented", "planted"] | Plugin = "text"  # its reader
    path: str | None = None  # a file, folder or glob, which any source reads in place of its own text
    store: str | None = None  # a prepared store, in place of all the rest

    id: str | None = None  # of a data set on the Hub
    config: str | None = None  # that data set's configuration
    revision: str | None = None  # its branch or commit
    column: str | None = None  # of the text in a table, such as page.text, or several with commas; None: the usual ones
    header: Annotated[int, Field(ge=0, le=10_000)] | None = None  # its line in a CSV or TSV file; 0: there is none
    quoting: Literal["auto", "csv", "none"] = "auto"  # none: quotes in a table are text; auto: so in some TSV files
    encoding: str | None = None  # of the files that are not Unicode; None: as they appear to be

    strength: Fraction = 0.4  # of corpus=planted: the chance that a word is drawn from its paragraph's topic
    persistence: Fraction = 0.0  # the chance that its next paragraph keeps the topic
    paragraph_words: Annotated[float, Field(ge=1, le=512)] = 24.0  # the mean length of its paragraphs

    layout: Literal["auto"] | Layout = "auto"  # what marks a paragraph; auto: by each file's type and lines
    sentences: Literal["punkt", "punkt_tab"] = "punkt"  # Punkt trained on this corpus, or NLTK's English one
    headings: Literal["paragraph", "attach", "drop"] = "paragraph"  # attach joins one to the next paragraph
    separators: Literal["keep", "drop"] = "keep"  # whether the newlines between paragraphs stay in the text

    tokenizer: str = "bpe"  # bpe trains one on this corpus; or gpt2, a Hub id or a tokenizer.json
    vocab_size: Annotated[PositiveInt, Field(le=2**20)] = 4096  # of the bpe tokenizer
    max_tokens: PositiveInt | None = None  # in the training split; None: all the text

    workers: Workers | None = None  # processes that build the store; None: the cores, up to 8
    max_document_mb: Annotated[PositiveFloat, Field(le=1e5)] = 50  # a longer text is cut; in millions of characters

    @field_validator("column", mode="before")
    @classmethod
    def _with_commas(cls, names: object) -> object:
        return ",".join(map(str, names)) if isinstance(names, list) else names

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")  # refuses codecs such as base64, which give no text
            return name and codecs.lookup(name).name
        except (LookupError, UnicodeError):
            raise ValueError("Python knows no such encoding; try utf-8, utf-16, cp1252 or gb18030") from None

    @model_validator(mode="after")
    def _settings_agree(self) -> "CorpusSettings":
        if self.tokenizer == "bpe" and self.vocab_size < 257:
            raise ValueError("corpus.vocab_size must be at least 257: 256 bytes and the end-of-text token")
        others = {"path", "id"} if self.source == "planted" else {"strength", "persistence", "paragraph_words"}
        if idle := self.model_dump(include=others, exclude_defaults=True):
            raise ValueError(f"corpus={self.name} has no use for corpus.{min(idle)}")
        return self

    def for_evaluation(self, tokenizer: str) -> "CorpusSettings":
        """This corpus under a model's own tokenizer. Only its held-out part is used, so little else is read."""
        return self.model_copy(update={"tokenizer": tokenizer, "max_tokens": self.max_tokens or 500_000})
