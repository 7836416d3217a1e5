"""Find the documents, paragraphs and sentences in token ids, without ever looking at a later token.

The segmenter reads whole texts, and a later character can change its mind: a code fence shows only at its third
backtick. So it is given a text that ends at a token, and decides about that token alone.
"""

import re
from functools import lru_cache

import numpy as np

from data_modules.settings import Layout
from data_modules.store.decoding import token_texts
from data_modules.store.encoder import Encoder
from data_modules.store.stream import TokenStream

_WORD = re.compile(r" ?[^\W_]+|,")  # no sentence begins between two such tokens, so the segmenter is not asked
_READ_INDENTS = ("indented", "markdown")  # these layouts can be reread only from a paragraph that has no indent


def find_structure(
    encoder: Encoder, layout: Layout, axes: list[str], tokens: np.ndarray, end_of_text: int
) -> TokenStream:
    """As in training, an end-of-text token is the last of its sentence, and a document begins after it.

    `axes` are the corpus's further axes. The segmenter rereads only from the paragraph before the current one, so
    the time grows with the number of tokens times the length of a paragraph.
    """
    ids, tokens = tokens.tolist(), tokens.astype(np.int32)
    texts = [encoder.tokenizer.decode([token], skip_special_tokens=False) for token in ids]
    is_word = [bool(_WORD.fullmatch(text)) for text in texts]
    documents, paragraphs, sentences, restarts = [], [], [], [0]
    labels: dict[str, list[int]] = {axis: [] for axis in axes}
    for at, token in enumerate(ids):
        if at == 0 or ids[at - 1] == end_of_text:
            documents.append(at)
            paragraphs.append(at)
            sentences.append(at)
            restarts = [at]
            for values in labels.values():
                values.append(0)
        elif token != end_of_text and not (is_word[at - 1] and is_word[at]):
            start = restarts[-2:][0]
            paragraph, found, found_labels = _segment(encoder, layout, tokens[start : at + 1].tobytes())
            # A boundary that shows only some tokens late begins at this token, as it does in `Run.generate`.
            if opens_paragraph := start + paragraph > paragraphs[-1]:
                paragraphs.append(at)
                if layout not in _READ_INDENTS or (texts[at - 1].endswith("\n") and texts[at][:1].strip()):
                    restarts.append(at)
            if opens_paragraph or start + found[-1] > sentences[-1]:
                previous = found.searchsorted(sentences[-1] - start, side="right") - 1
                for axis, values in labels.items():
                    own = found_labels.get(axis)
                    values.append(values[-1] + (0 if own is None else own[-1] - own[previous]))
                sentences.append(at)
    arrays = {axis: np.array(values) for axis, values in labels.items()}
    return TokenStream(tokens, np.array(documents), np.array(paragraphs), np.array(sentences), arrays, 0 * tokens)


@lru_cache(maxsize=2**15)  # generation, and the answers to one question, repeat the same beginnings
def _segment(encoder: Encoder, layout: Layout, tokens: bytes) -> tuple[int, np.ndarray, dict[str, np.ndarray]]:
    """Return where the last paragraph starts, where each sentence does, and the sentences' further labels."""
    ids = np.frombuffer(tokens, np.int32).tolist()
    found = encoder.structure_of(ids, "".join(token_texts(encoder.tokenizer, ids)), layout)
    return found.paragraph_starts[-1], found.sentence_starts, found.labels
