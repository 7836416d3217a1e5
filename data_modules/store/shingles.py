"""Find the held-out documents that repeat training text, by hashes of their shingles (runs of consecutive words).

Case, whitespace and punctuation play no part, and neither does the way in which the text was cut into documents.
"""

import hashlib
import unicodedata
from collections.abc import Iterable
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
_LETTER = 1
_IDEOGRAPH = 2
# Stored sketches hold these hashes, so another way of hashing needs another format of the store.
_BASE = 0x9E3779B97F4A7C15
_POWERS = np.full(_CHUNK, _BASE, np.uint64).cumprod()
_INVERSE_POWERS = np.full(_CHUNK, pow(_BASE, -1, 2**64), np.uint64).cumprod()
_WEIGHTS = np.full(SHINGLE_WORDS, 0xD1342543DE82EF95, np.uint64).cumprod()


@cache
def _character_kinds() -> np.ndarray:
    """The kind of every code point: `_LETTER` for letters and digits, `_IDEOGRAPH` for Chinese, and else 0."""
    kinds = np.zeros(0x110000, np.uint8)
    characters = np.arange(0x40000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for kind, pattern in ((_LETTER, r"[\p{L}\p{M}\p{N}]+"), (_IDEOGRAPH, r"\p{Han}+")):
        for run in regex.finditer(pattern, characters):
            kinds[run.start() : run.end()] = kind
    return kinds


def _word_hashes(text: str) -> np.ndarray:
    """A hash of each word. A word is a run of letters and digits, or one Chinese character."""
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
    """A document as a 64-bit hash of each word, and a hash of the whole document."""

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


@dataclass(frozen=True)
class _Sample:
    """A random sample of a set of hashes: those up to `limit`, sorted. They may be cut down to their low bits."""

    hashes: np.ndarray
    limit: int = 2**64 - 1

    def covers(self, hashes: np.ndarray) -> np.ndarray:
        """For each hash, whether the sample can tell if the set has it."""
        return hashes <= np.uint64(self.limit)

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.zeros(len(hashes), bool)
        keys = hashes.astype(self.hashes.dtype)
        return self.covers(hashes) & (self.hashes.take(self.hashes.searchsorted(keys), mode="clip") == keys)


@dataclass(frozen=True)
class Sketch:
    """Some of the hashes of a training split. A run folder keeps a random sample of them in place of the text."""

    wholes: _Sample
    shingles: _Sample

    @classmethod
    def read(cls, path: Path) -> "Sketch":
        with np.load(path) as arrays:
            whole_limit, shingle_limit = arrays["limits"].tolist()
            return cls(_Sample(arrays["documents"], whole_limit), _Sample(arrays["shingles"], shingle_limit))

    def can_judge(self, document: HashedText) -> bool:
        """Whether the sample covers any hash of the document."""
        return bool(self.wholes.covers(document.whole)[0] or self.shingles.covers(document.shingles()).any())

    def is_repeated_by(self, document: HashedText) -> bool:
        """Whether the document is a training document, or most of its words lie in shingles of the training text."""
        if self.wholes.holds(document.whole)[0]:
            return True
        hashes = document.shingles()
        found = self.shingles.holds(hashes)
        if not found.any():
            return False
        words = np.sort(sliding_window_view(document.words, SHINGLE_WORDS)[found])
        found[found.nonzero()] = 1 + np.count_nonzero(np.diff(words), axis=1) >= _FEWEST_DIFFERENT_WORDS
        return _words_in(found) > _LARGEST_SHARE * _words_in(self.shingles.covers(hashes))


def _words_in(shingles: np.ndarray) -> int:
    """How many words lie in the shingles that are marked as true."""
    return int(np.count_nonzero(np.convolve(shingles, np.ones(SHINGLE_WORDS))))


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """The sorted distinct values. np.unique would put them into a hash table first, from NumPy 2.3 on."""
    hashes = np.sort(hashes)
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))


class HeldOutIndex:
    """The hashes of the held-out documents. Training text is streamed past them, so its size costs no memory."""

    def __init__(self, documents: Iterable[HashedText]) -> None:
        parts = [part for document in documents for part in (document.whole, document.shingles())]
        self._hashes = _distinct(np.concatenate([np.zeros(1, np.uint64), *parts]))
        self._seen = np.zeros(len(self._hashes), bool)
        # A table of the leading bits spares most shingles the binary search.
        bits = len(self._hashes).bit_length() + 3
        self._shift = np.uint64(64 - bits)
        self._occurs = np.zeros(2**bits, bool)
        self._occurs[self._hashes >> self._shift] = True

    def add_training_text(self, text: HashedText) -> None:
        hashes = np.concatenate([text.whole, text.shingles()])
        hashes = hashes[self._occurs[hashes >> self._shift]]
        places = self._hashes.searchsorted(hashes)
        self._seen[places[self._hashes.take(places, mode="clip") == hashes]] = True

    def sketch(self) -> Sketch:
        """The hashes that the training text has shown so far, which judge the held-out documents exactly."""
        seen = _Sample(self._hashes[self._seen])
        return Sketch(seen, seen)


class _SmallestHashes:
    """Keeps the smallest of the hashes that it is given, which are a random sample of bounded size."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._kept = bytearray()

    def add(self, hashes: np.ndarray) -> None:
        self._kept += hashes[hashes <= np.uint64(self.limit)].tobytes()
        if len(self._kept) > 2 * _SKETCH_HASHES * hashes.itemsize:
            self._kept = bytearray(self._thinned_out())

    def _thinned_out(self) -> np.ndarray:
        hashes = _distinct(np.frombuffer(self._kept, np.uint64))
        if len(hashes) > _SKETCH_HASHES:
            self.limit = int(hashes[_SKETCH_HASHES - 1])
        return hashes[:_SKETCH_HASHES]

    def low_bits(self) -> np.ndarray:
        """The sample, cut down to 32 bits and sorted. This may lower `limit`."""
        return np.sort(self._thinned_out().astype("<u4"))


class SketchWriter:
    """Samples the hashes of the training documents and of their shingles, and writes them as a `Sketch`."""

    def __init__(self) -> None:
        self._wholes = _SmallestHashes(2**64 - 1)
        # With every shingle, a known passage could be continued word by word. So at most a quarter is kept.
        self._shingles = _SmallestHashes(2**62)

    def add_training_text(self, text: HashedText) -> None:
        self._wholes.add(text.whole)
        self._shingles.add(text.shingles())

    def write(self, path: Path) -> None:
        np.savez(
            path,
            documents=self._wholes.low_bits(),
            shingles=self._shingles.low_bits(),
            limits=np.array([self._wholes.limit, self._shingles.limit], "<u8"),
        )
