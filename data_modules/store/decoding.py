"""From tokens back to text: what each token adds, and where the sentences begin in that text."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

_UNFINISHED = "\ufffd"  # what a decoder writes for the first bytes of a character
# A token whose last character to begin is a Chinese one or a Hangul syllable, in GPT-2's or Llama's spelling of bytes.
_BEGINS_UNCASED = re.compile(r"(?:[ä-éë-í]|<0xE[4-9B-D]>)(?:[^Â-ô<]|<0x[89AB].>){0,2}\Z")


def token_texts(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that takes several tokens comes with the last of them."""
    steps = list(_decode(tokenizer, tokens))
    return [text for text, _ in steps[:-1]] + ["".join(step) for step in steps[-1:]]


def text_with_offsets(tokenizer: Tokenizer, tokens: Sequence[int]) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """The tokens' text, and for each token its first character, its end, and how many characters are whole after it.

    An unfinished last character is written as one of its kind.
    """
    texts, unfinished = zip(*_decode(tokenizer, tokens), strict=True)
    whole = np.cumsum([len(text) for text in texts])
    last = unfinished[-1]
    if last and _BEGINS_UNCASED.search("".join(tokenizer.id_to_token(token) or "" for token in tokens[-3:])):
        last = "一"
    return "".join(texts) + last, np.append(0, whole[:-1]), whole + np.array(list(map(bool, unfinished))), whole


def _decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[tuple[str, str]]:
    """For each token, the characters that it completes and what then stands unfinished.

    The library's `DecodeStream` fails if a token changes earlier text, as a stray byte does under byte fallback.
    """

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(tokens[start:stop], skip_special_tokens=False)

    context, start, given = 0, 0, 0  # the tokens from `start` are unfinished, and have given that many characters
    for stop in range(1, len(tokens) + 1):
        before, both = decode(context, start), decode(context, stop)
        text = both[len(before) :] if both.startswith(before) else decode(start, stop)
        whole = text.rstrip(_UNFINISHED)
        yield whole[given:], text[len(whole) :]
        context, start, given = (start, stop, 0) if whole == text else (context, start, max(given, len(whole)))


def find_sentences(tokenizer: Tokenizer, decoded: str, sentences: Sequence[str]) -> np.ndarray:
    """Where the first visible character of each sentence stands in the `decoded` tokens.

    Segmenting changes whitespace, so only the other characters are matched. A sentence that the tokenizer
    normalises, for example by composing accents, is looked for as the tokenizer writes it.
    """
    visible, starts, end = "".join(decoded.split()), [], 0
    for sentence in sentences:
        wanted = "".join(sentence.split())
        if not visible.startswith(wanted, end):
            wanted = "".join("".join(token_texts(tokenizer, _ids(tokenizer, sentence))).split())
        starts.append(max(end, visible.find(wanted, end)))
        end = starts[-1] + len(wanted)
    places = np.append(np.flatnonzero([not character.isspace() for character in decoded]), len(decoded))
    return places[np.minimum(starts, len(visible))]


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids
