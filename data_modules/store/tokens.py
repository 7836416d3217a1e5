"""Which characters each token stands for: from text to tokens, and from tokens back to text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

# A word with the whitespace before it. The tokenizer's own regex counts U+001C to U+001F as visible characters.
_WORD = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]+|[^\S\x1c-\x1f]+")
_MOST_WORDS = 500_000
_CHUNK = 50_000
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.S)
_UNFINISHED = "\ufffd"  # what a decoder writes for the first bytes of a character
# A token whose last character to begin is a Chinese one or a Hangul syllable, in GPT-2's or Llama's spelling of bytes.
_BEGINS_UNCASED = re.compile(r"(?:[ä-éë-í]|<0xE[4-9B-D]>)(?:[^Â-ô<]|<0x[89AB].>){0,2}\Z")


def chunks(text: str) -> Iterator[tuple[int, str]]:
    """Cut a text where words end, into (offset, piece). The tokenizer needs 100 bytes for each character."""
    start = 0
    while start < len(text):
        end = start + _CHUNK
        if end < len(text) and (word := _LAST_WORD_END.match(text, start, end)):
            end = word.end()
        yield start, text[start:end]
        start = end


def tokens_with_offsets(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """[tokens, 3]: each token's id, its first character, and the character after its last."""
    encoding = tokenizer.encode(text, add_special_tokens=False)
    rows = zip(encoding.ids, encoding.offsets, strict=True)
    return np.array([value for token, (start, end) in rows for value in (token, start, end)], np.intc).reshape(-1, 3)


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
    """A faster `tokens_with_offsets` for a tokenizer that `splits_at_words`. It tokenises each distinct word once.

    Tracking offsets is most of the tokenizer's work, and words repeat.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> bytes:
        if len(self) >= _MOST_WORDS:
            self.clear()
        packed = tokens_with_offsets(self._tokenizer, word).tobytes()
        if len(word) <= 64:
            self[word] = packed
        return packed

    def tokens_with_offsets(self, text: str) -> np.ndarray:
        words = _WORD.findall(text)
        packed = list(map(self.__getitem__, words))
        table = np.frombuffer(bytearray().join(packed), np.intc).reshape(-1, 3)
        # The cached offsets count from the word's start, and must count from the text's start.
        characters = np.fromiter(map(len, words), np.intc, len(words))
        tokens = np.fromiter(map(len, packed), np.intc, len(words)) // table.strides[0]
        table[:, 1:] += np.repeat(np.cumsum(characters, dtype=np.intc) - characters, tokens)[:, None]
        return table


def token_texts(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that takes several tokens comes with the last of them."""
    steps = list(_decode(tokenizer, tokens))
    return [text for text, _ in steps[:-1]] + ["".join(step) for step in steps[-1:]]


def text_with_offsets(tokenizer: Tokenizer, tokens: Sequence[int]) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """The tokens' text, and for each token its first character, its end, and how many characters are whole after it.

    If the last character is unfinished but is bound to be Chinese or Hangul, a Chinese character stands for it.
    """
    texts, unfinished = zip(*_decode(tokenizer, tokens), strict=True)
    whole = np.cumsum([len(text) for text in texts])
    last = unfinished[-1]
    if last and _BEGINS_UNCASED.search("".join(tokenizer.id_to_token(token) or "" for token in tokens[-3:])):
        last = "一"
    return "".join(texts) + last, np.append(0, whole[:-1]), whole + list(map(bool, unfinished)), whole


def _decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[tuple[str, str]]:
    """For each token, the characters that it completes and the text that then stands unfinished.

    The library's `DecodeStream` fails if a token changes earlier text, as a stray byte does under byte fallback.
    """
    context: tuple[int, ...] = ()  # these tokens are decoded too, since a decoder may strip the first token's space
    unfinished: tuple[int, ...] = ()
    given = 0  # how many characters the unfinished tokens have given
    for token in tokens:
        unfinished += (token,)
        text = _text_after(tokenizer, context, unfinished)
        whole = text.rstrip(_UNFINISHED)
        yield whole[given:], text[len(whole) :]
        given = max(given, len(whole))
        if whole == text:
            context = unfinished
            unfinished = ()
            given = 0


@lru_cache(maxsize=2**16)  # a text that grows token by token is decoded again and again
def _text_after(tokenizer: Tokenizer, context: tuple[int, ...], tokens: tuple[int, ...]) -> str:
    """The text that some tokens add to that of the `context` before them."""
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    before = decode(context)
    both = decode(context + tokens)
    return both[len(before) :] if both.startswith(before) else decode(tokens)


def find_sentences(tokenizer: Tokenizer, decoded: str, sentences: Sequence[str]) -> np.ndarray:
    """Where the first visible character of each sentence stands in the `decoded` tokens.

    Segmenting changes whitespace, so only the other characters are matched. A sentence that the tokenizer
    normalises, for example by composing accents, is looked for as the tokenizer writes it.
    """
    visible = "".join(decoded.split())
    starts = []
    end = 0
    for sentence in sentences:
        wanted = "".join(sentence.split())
        if not visible.startswith(wanted, end):
            rewritten = "".join(token_texts(tokenizer, tokenizer.encode(sentence, add_special_tokens=False).ids))
            wanted = "".join(rewritten.split())
        starts.append(max(end, visible.find(wanted, end)))
        end = starts[-1] + len(wanted)
    places = np.append(np.flatnonzero([not character.isspace() for character in decoded]), len(decoded))
    return places.take(starts, mode="clip")
