"""Sketches of samples: their sets of token n-grams, and the keys that locality-sensitive hashing sorts them by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from speed_strategy.data.order import mix

# Few enough that the passes over a piece, one for each hash function, stay in the cache.
PIECE_TOKENS = 1 << 16
_MOST_HASHES = 128
# The chance that two samples whose similarity is just the threshold share no band.
_MISSED = 0.01
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Sketch(NamedTuple):
    """Of consecutive samples. One that is no longer than an n-gram has an empty set, and keys that mean nothing.

    Attributes:
        ngrams: Each sample's distinct n-grams as ascending 32-bit hashes, end to end.
        sizes: How many each sample has.
        keys: For each band and sample, a hash of the band's part of the MinHash signature.
    """

    ngrams: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray


@dataclass(frozen=True, kw_only=True)
class MinHash:
    """Two samples with Jaccard similarity s have the same key in a band with probability s ** rows."""

    ngram: int
    bands: int
    rows: int

    @classmethod
    def for_threshold(cls, threshold: float, ngram: int) -> "MinHash":
        """The longest bands that the hash functions suffice for, since those bring the fewest unlike candidates."""
        for rows in range(16, 0, -1):
            bands = 1 if threshold == 1 else math.ceil(math.log(_MISSED) / math.log1p(-(threshold**rows)))
            if bands * rows <= _MOST_HASHES:
                break
        return cls(ngram=ngram, bands=bands, rows=rows)

    def sketches(self, flat: np.ndarray, lengths: np.ndarray) -> Iterator[Sketch]:
        edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        cuts = np.flatnonzero(np.diff(edges[:-1] // PIECE_TOKENS)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(lengths)]):
            ngrams, sizes = self._sets(flat[edges[start] : edges[stop]], lengths[start:stop])
            yield Sketch(ngrams, sizes, self._keys(ngrams, sizes))

    def _sets(self, flat: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens = mix(flat.astype(np.uint64) + _ODD)
        count = max(len(tokens) - self.ngram + 1, 0)
        hashes = np.zeros(count, np.uint64)
        for offset in range(self.ngram):
            hashes *= _ODD
            hashes += tokens[offset : offset + count]
        samples = np.repeat(np.arange(len(lengths)), lengths)
        first, last = samples[:count], samples[self.ngram - 1 :]
        # A set of one 32-bit hash would equal another by chance among millions, so such samples go by their digests.
        inside = (first == last) & (lengths > self.ngram)[first]
        pairs = np.sort((first.astype(np.uint64) << 32 | mix(hashes) >> 32)[inside])
        pairs = np.delete(pairs, np.flatnonzero(pairs[1:] == pairs[:-1]))
        return pairs.astype(np.uint32), np.bincount((pairs >> 32).astype(np.intp), minlength=len(lengths))

    def _keys(self, ngrams: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        starts = (np.cumsum(sizes) - sizes)[sizes > 0]
        # Multiplying by an odd number permutes the 32-bit integers.
        factors = mix(np.arange(1, self.bands * self.rows + 1, dtype=np.uint64)).astype(np.uint32) | 1
        keys, permuted = np.zeros((self.bands, len(sizes)), np.uint64), np.empty_like(ngrams)
        for band, band_factors in zip(keys, factors.reshape(self.bands, self.rows), strict=True):
            key = np.zeros(len(starts), np.uint64)
            for factor in band_factors:
                key = key * _ODD + np.minimum.reduceat(np.multiply(ngrams, factor, out=permuted), starts)
            band[sizes > 0] = mix(key)
        return keys
