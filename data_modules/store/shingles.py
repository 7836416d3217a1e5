"""Find the held-out documents that repeat training text, by hashes of their shingles (runs of consecutive words).

Case, whitespace and punctuation play no part, and neither does the way in which the text was cut into documents.
"""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view

SKETCH_FILE = "sketch.npz"
SHINGLE_WORDS = 8
_FEWEST_DIFFERENT_WORDS = 5  # a shingle with fewer, such as a row of zeros, recurs by chance
_LARGEST_SHARE = 0.5  # of a held-out document's words that may lie in shingles of the training text
_SKETCH_HASHES = 2**20
_CHUNK = 2**16
_LETTER, _IDEOGRAPH = 1, 2
# Stored sketches hold these hashes, so another way of hashing needs another format of the store.
_BASE = 0x9E3779B97F4A7C15
_POWERS, _INVERSE_POWERS = (np.full(_CHUNK, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
_WEIGHTS = np.full(SHINGLE_WORDS, 0xD1342543DE82EF95, np.uint64).cumprod()


@cache
def _character_kinds() -> np.ndarray:
    """A word is a run of letters and digits, or one Chinese character."""
    kinds = np.zeros(0x110000, np.uint8)
    characters = np.arange(0x40000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for kind, pattern in ((_LETTER, r"[\p{L}\p{M}\p{N}]+"), (_IDEOGRAPH, r"\p{Han}+")):
        for run in regex.finditer(pattern, characters):
            kinds[run.start() : run.end()] = kind
    return kinds


def _word_hashes(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    kinds = _character_kinds().take(codes)
    in_word = kinds > 0
    opens = in_word.copy()
    opens[1:] &= (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
    starts = opens.nonzero()[0]
    # Each word is a polynomial in its characters, modulo 2**64, whose bits are then mixed.
    hashes = np.add.reduceat(codes * in_word * _POWERS[: len(codes)], starts) * _INVERSE_POWERS[starts] * _WEIGHTS[0]
    return hashes ^ (hashes >> np.uint64(29))


@dataclass(frozen=True)
class HashedText:
    """A document as a 64-bit hash of each word, and one of the whole."""

    words: np.ndarray
    whole: np.ndarray  # [1]

    @classmethod
    def of(cls, text: str) -> "HashedText":
        text = unicodedata.normalize("NFKC", text).casefold()
        words = np.concatenate([_word_hashes(text[at : at + _CHUNK]) for at in range(0, len(text) + 1, _CHUNK)])
        content = words.astype("<u8").tobytes() or "".join(text.split()).encode(errors="surrogatepass")
        return cls(words, np.frombuffer(hashlib.sha256(content).digest()[:8], "<u8"))

    def shingles(self) -> np.ndarray:
        """The hash of the shingle that starts at each word."""
        return np.convolve(self.words, _WEIGHTS, "valid") if len(self.words) >= SHINGLE_WORDS else self.words[:0]

    def share_in(self, found: np.ndarray, looked_up: np.ndarray) -> float:
        """Of the words in the shingles that were looked up, the share that lies in shingles that were found."""
        if not found.any():
            return 0.0
        words, telling = np.sort(sliding_window_view(self.words, SHINGLE_WORDS)[found]), found.copy()
        telling[found] = 1 + np.count_nonzero(np.diff(words), axis=1) >= _FEWEST_DIFFERENT_WORDS
        inside, of = (np.count_nonzero(np.convolve(flags, np.ones(SHINGLE_WORDS))) for flags in (telling, looked_up))
        return float(inside / of)


class HeldOutIndex:
    """The hashes of the held-out documents. Training text is streamed past them, so its size costs no memory."""

    def __init__(self, documents: Sequence[HashedText]) -> None:
        parts = [part for document in documents for part in (document.whole, document.shingles())]
        self._documents, self._hashes = documents, _distinct(np.concatenate([np.zeros(1, np.uint64), *parts]))
        self._seen = np.zeros(len(self._hashes), bool)
        # A table of the leading bits spares most shingles the binary search.
        bits = len(self._hashes).bit_length() + 3
        self._shift, self._occurs = np.uint64(64 - bits), np.zeros(2**bits, bool)
        self._occurs[self._hashes >> self._shift] = True

    def add_training_text(self, text: HashedText) -> None:
        hashes = np.concatenate([text.whole, text.shingles()])
        hashes = hashes[self._occurs[hashes >> self._shift]]
        places = self._hashes.searchsorted(hashes)
        self._seen[places[self._hashes.take(places, mode="clip") == hashes]] = True

    def repeats(self) -> list[bool]:
        """For each held-out document, whether it repeats the training text that has been added."""
        seen = self._hashes[self._seen]
        return [_repeats(document, _Sample(seen), _Sample(seen)) for document in self._documents]


@dataclass(frozen=True)
class _Sample:
    """The sorted hashes of a set that do not exceed `limit`. They may be cut down to their low bits."""

    hashes: np.ndarray
    limit: int = 2**64 - 1

    def covers(self, hashes: np.ndarray) -> np.ndarray:
        return hashes <= np.uint64(self.limit)

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.zeros(len(hashes), bool)
        keys = hashes.astype(self.hashes.dtype)
        return self.covers(hashes) & (self.hashes.take(self.hashes.searchsorted(keys), mode="clip") == keys)


def _repeats(document: HashedText, wholes: _Sample, shingles: _Sample) -> bool:
    own = document.shingles()
    share = document.share_in(shingles.holds(own), shingles.covers(own))
    return bool(wholes.holds(document.whole)[0]) or share > _LARGEST_SHARE


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """The sorted distinct values. np.unique would put them into a hash table first, from NumPy 2.3 on."""
    hashes = np.sort(hashes)
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))


class SketchWriter:
    """Keeps the smallest hashes of the training documents and of their shingles: a random sample of bounded size."""

    def __init__(self) -> None:
        # With every shingle, a known passage could be continued word by word. So at most a quarter is kept.
        self._limits, self._kept = [2**64 - 1, 2**62], [bytearray(), bytearray()]

    def add_training_text(self, text: HashedText) -> None:
        for kind, hashes in enumerate((text.whole, text.shingles())):
            self._kept[kind] += hashes[hashes <= np.uint64(self._limits[kind])].tobytes()
            if len(self._kept[kind]) > 2 * _SKETCH_HASHES * hashes.itemsize:
                self._thin_out(kind)

    def _thin_out(self, kind: int) -> np.ndarray:
        hashes = _distinct(np.frombuffer(self._kept[kind], np.uint64))
        if len(hashes) > _SKETCH_HASHES:
            hashes = hashes[:_SKETCH_HASHES]
            self._limits[kind] = int(hashes[-1])
        self._kept[kind] = bytearray(hashes.tobytes())
        return hashes

    def write(self, path: Path) -> None:
        wholes, shingles = (np.sort(self._thin_out(kind).astype("<u4")) for kind in range(2))
        np.savez(path, documents=wholes, shingles=shingles, limits=np.array(self._limits, "<u8"))


class Sketch:
    """A sample of the hashes of a training split, which a run folder keeps in place of the text."""

    def __init__(self, path: Path) -> None:
        with np.load(path, allow_pickle=False) as arrays:
            self._wholes, self._shingles = map(
                _Sample, (arrays["documents"], arrays["shingles"]), arrays["limits"].tolist()
            )

    def can_judge(self, document: HashedText) -> bool:
        return bool(self._wholes.covers(document.whole)[0] or self._shingles.covers(document.shingles()).any())

    def is_repeated_by(self, document: HashedText) -> bool:
        return _repeats(document, self._wholes, self._shingles)
