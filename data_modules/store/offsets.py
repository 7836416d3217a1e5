"""Token ids with their character offsets, and a quicker way to them for byte-level tokenizers."""

import re
from array import array
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

_SPACE, _VISIBLE = r"[^\S\x1c-\x1f]", r"[\S\x1c-\x1f]"  # the tokenizer's regex counts these four as visible
_WORD = re.compile(f"{_SPACE}*+{_VISIBLE}+|{_SPACE}+")
_MOST_WORDS = 500_000
_CHUNK = 50_000
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.S)


def tokens_with_offsets(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """[tokens, 3]: id, first character, and the character after the last."""
    return np.frombuffer(_packed(tokenizer, text), np.intc).reshape(-1, 3)


def _packed(tokenizer: Tokenizer, text: str) -> bytes:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    rows = zip(encoding.ids, encoding.offsets, strict=True)
    return array("i", [value for token, (start, end) in rows for value in (token, start, end)]).tobytes()


def splits_at_words(tokenizer: Tokenizer) -> bool:
    """Whether no token reaches from a word into the whitespace after it, as with GPT-2's pattern."""
    splitter = tokenizer.pre_tokenizer
    return (
        isinstance(splitter, pre_tokenizers.ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
        and tokenizer.normalizer is None
        and all(token.special for token in tokenizer.get_added_tokens_decoder().values())
    )


class WordCache(dict[str, bytes]):
    """Tokenises each distinct word once. Tracking offsets is most of the tokenizer's work, and words repeat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> bytes:
        if len(self) >= _MOST_WORDS:
            self.clear()
        packed = _packed(self._tokenizer, word)
        if len(word) <= 64:
            self[word] = packed
        return packed

    def tokens_with_offsets(self, text: str) -> np.ndarray:
        words = _WORD.findall(text)
        packed = list(map(self.__getitem__, words))
        table = np.frombuffer(bytearray().join(packed), np.intc).reshape(-1, 3)
        lengths, sizes = (np.fromiter(map(len, items), np.intc, len(words)) for items in (words, packed))
        table[:, 1:] += np.repeat(np.cumsum(lengths, dtype=np.intc) - lengths, sizes // table.strides[0])[:, None]
        return table


def chunks(text: str) -> Iterator[tuple[int, str]]:
    """(offset, piece), cut where a word ends. The tokenizer needs 100 bytes a character of its input."""
    start = 0
    while start < len(text):
        end = start + _CHUNK
        if end < len(text) and (word := _LAST_WORD_END.match(text, start, end)):
            end = word.end()
        yield start, text[start:end]
        start = end
