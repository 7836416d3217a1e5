"""From tokens back to text, and to the sentences that they lie in."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def token_texts(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that takes several tokens comes with the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, token) or "" for token in tokens]


def sentence_of_each(texts: Sequence[str], sentences: Sequence[str]) -> np.ndarray:
    """For each of the `token_texts`, the index of its sentence. Whitespace goes with the sentence before it.

    Segmenting changes whitespace, so only the other characters are matched.
    """
    visible = ["".join(text.split()) for text in texts]
    whole, starts, end = "".join(visible), [], 0
    for sentence in ("".join(sentence.split()) for sentence in sentences):
        starts.append(max(end, whole.find(sentence, end)))
        end = starts[-1] + len(sentence)
    before = np.cumsum([0, *map(len, visible[:-1])]) - [text.isspace() for text in texts]
    return np.maximum(np.searchsorted(starts, np.maximum.accumulate(before), side="right") - 1, 0)
