"""Finds samples that are alike: bands propose a bounded number of candidates, and exact similarity decides."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from speed_strategy.data.duplicates.digests import first_copies
from speed_strategy.data.duplicates.minhash import Sketch
from speed_strategy.data.rows import mapped

# How many earlier samples of a bucket are candidates. With all of them, boilerplate would take quadratic time.
_DEPTH = 8
_BLOCK = 1 << 10


class Index:
    """All samples' sketches, in files under `folder`. A bucket is the samples that have one key in one band.

    Only the first of a sample's copies is in any bucket, and only the first `searched` samples can be found.
    """

    def __init__(self, digests: np.ndarray, sketches: Iterable[Sketch], folder: Path, bands: int, searched: int):
        self.first = first_copies(digests)
        paths = [folder / f"keys-{band}" for band in range(bands)]
        sizes = [np.zeros(1, np.int64)]
        with ExitStack() as files:
            ngrams, *columns = (files.enter_context(open(path, "wb")) for path in (folder / "ngrams", *paths))
            for sketch in sketches:
                ngrams.write(sketch.ngrams.data)
                sizes.append(sketch.sizes)
                for column, keys in zip(columns, sketch.keys, strict=True):
                    column.write(keys.data)
        self._edges = np.concatenate(sizes).cumsum()
        del sizes
        listed = (self.first == np.arange(len(digests))) & (self._edges[1:] > self._edges[:-1])
        with open(folder / "links", "wb") as links:
            for path in paths:
                links.write(_links(np.fromfile(path, np.uint64), listed, searched).data)
                path.unlink()
        self._ngrams = mapped(folder / "ngrams").view(np.uint32)
        self._links = mapped(folder / "links").view(np.int64).reshape(bands, -1)

    def candidates(self, start: int) -> Iterator[tuple[int, np.ndarray]]:
        """In order, each sample from `start` on that shares a bucket with earlier ones, and the latest of those."""
        bands = np.arange(len(self._links))
        for block in range(start, len(self.first), _BLOCK):
            samples = block + np.flatnonzero((self._links[:, block : block + _BLOCK] >= 0).any(0))
            steps = [self._links[bands, samples[:, None]]]
            while len(steps) < _DEPTH and (steps[-1] >= 0).any():
                steps.append(np.where(steps[-1] >= 0, self._links[bands, steps[-1]], -1))
            for sample, earlier in zip(samples.tolist(), np.concatenate(steps, axis=1), strict=True):
                yield sample, earlier[earlier >= 0]

    def most_similar(self, sample: int, candidates: np.ndarray, threshold: float) -> int | None:
        """The candidate of the highest Jaccard similarity, if that is at least the threshold."""
        own = self._ngrams[self._edges[sample] : self._edges[sample + 1]]
        best, highest = None, threshold
        # Latest first, so that the earliest wins a tie.
        for other in sorted(set(candidates.tolist()), reverse=True):
            theirs = self._ngrams[self._edges[other] : self._edges[other + 1]]
            if min(len(own), len(theirs)) / max(len(own), len(theirs)) < highest:
                continue
            both = np.concatenate([own, theirs])
            both.sort()
            shared = np.count_nonzero(both[1:] == both[:-1])
            if (similarity := shared / (len(both) - shared)) >= highest:
                best, highest = other, similarity
        return best


def cluster(index: Index, threshold: float) -> np.ndarray:
    """The first sample of each sample's cluster.

    A sample joins a cluster only if it is like that first sample. Were any member enough, a chain of small edits would
    join samples that have nothing in common, and all but one of them would be dropped.
    """
    leaders = index.first.copy()
    for sample, earlier in index.candidates(0):
        if (leader := index.most_similar(sample, leaders[earlier], threshold)) is not None:
            leaders[sample] = leader
    return leaders[index.first]


def overlap(index: Index, threshold: float, searched: int) -> np.ndarray:
    """Whether each sample after the first `searched` is like one of those."""
    found = index.first < searched
    for sample, earlier in index.candidates(searched):
        found[sample] = index.most_similar(sample, earlier, threshold) is not None
    return found[index.first[searched:]]


def _links(keys: np.ndarray, listed: np.ndarray, searched: int) -> np.ndarray:
    """For each sample, the latest earlier one in its bucket that can be found, or -1."""
    count, bits = len(keys), len(keys).bit_length()
    # With the position in a key's low bits, a plain sort is stable, and several times quicker than an argsort.
    keys = (keys >> bits << bits | np.arange(count, dtype=np.uint64))[listed]
    keys.sort()
    samples = (keys & np.uint64((1 << bits) - 1)).view(np.int64)
    keys >>= bits
    latest = np.arange(len(keys))[:-1]
    latest[samples[:-1] >= searched] = 0
    np.maximum.accumulate(latest, out=latest)
    linked = (keys[latest] == keys[1:]) & (samples < searched)[latest]
    del keys
    links = np.full(count, -1, np.int64)
    links[samples[1:][linked]] = samples[latest[linked]]
    return links
