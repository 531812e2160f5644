"""Cuts each pass over some samples into the batches of steps. A sample is named by its place among those."""

import bisect
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from speed_strategy.data.curriculum import CurriculumOptions, CurriculumOrder, take
from speed_strategy.data.order import Analysis, Cursor, Draw, Samples, shuffle_keys


class BatchOrder:
    """A pass is a series of packs, and a batch takes `per_batch` of them. Every pass has as many.

    Attributes:
        identity: What a position in this order is one in. Checkpoints store it.
        settings: The part of that which doesn't depend on the samples.
        lengths: The samples' tokens, if the order goes by them.
    """

    identity: str
    settings: str
    lengths: np.ndarray | None = None

    def __init__(self, packs: int, per_batch: int) -> None:
        self._packs, self.per_batch = packs, per_batch
        self._lap = -1
        self._ids = self._edges = np.empty(0, np.int64)

    def _arrange(self, lap: int) -> tuple[np.ndarray, np.ndarray]:
        """That pass's samples, and where each pack starts and the last one ends."""
        raise NotImplementedError

    def _shuffle(self, lap: int) -> None:
        if lap != self._lap:
            (self._ids, self._edges), self._lap = self._arrange(lap), lap

    def packs(self, lap: int) -> Iterator[np.ndarray]:
        ids, edges = self._arrange(lap)
        return (ids[start:end] for start, end in pairwise(edges))

    def _packs_left(self, cursor: Cursor) -> int:
        if not cursor.offset:
            return self._packs
        self._shuffle(cursor.lap)
        return len(self._edges) - int(self._edges.searchsorted(cursor.offset, "right"))

    def steps_left(self, cursor: Cursor, num_batches: int) -> int:
        """The steps left in the cursor's pass, with `num_batches` batches in each."""
        return -(-self._packs_left(cursor) // (num_batches * self.per_batch))

    def draw(self, cursor: Cursor, step: int, num_batches: int) -> Draw:
        lap, start = cursor
        self._shuffle(lap)
        total, first = len(self._ids), int(self._edges.searchsorted(start, "right"))
        ends, later = (
            self._edges[first : first + num_batches * self.per_batch],
            self.steps_left(cursor, num_batches) - 1,
        )
        # The pass's last step has too few packs, and splits them. Leave it a sample for each batch, if possible.
        end = min(int(ends[-1]), max(total - later * num_batches, start + num_batches))
        edges = np.concatenate([[start], ends[ends < end], [end]]) - start
        batches = spread(self._ids[start:end], edges, num_batches, self._ids)
        return Draw(batches, Cursor(lap, end) if later else Cursor(lap + 1, 0))


def spread(ids: np.ndarray, edges: np.ndarray, num_batches: int, spare: np.ndarray) -> list[np.ndarray]:
    """Deals packs out to exactly `num_batches` batches. No rank may go without one, so too few packs are split."""
    if (packs := len(edges) - 1) > num_batches:
        edges = edges[np.arange(num_batches + 1) * packs // num_batches]
    batches = np.split(ids, edges[1:-1])
    while len(batches) < num_batches:
        largest = max(range(len(batches)), key=lambda index: len(batches[index]))
        if len(batches[largest]) > 1:
            batches[largest : largest + 1] = np.array_split(batches[largest], 2)
        else:
            # DistributedSampler also repeats the pass's first samples.
            batches.append(spare[[(len(batches) - len(ids)) % len(spare)]])
    return batches


class PlainOrder(BatchOrder):
    """Batches of the loader's own size. Without a seed, the samples stay in their order."""

    def __init__(self, count: int, batch_size: int, drop_last: bool, seed: int | None) -> None:
        super().__init__(count, batch_size)
        self._drop_last, self._seed = drop_last, seed
        self.settings = "batches in order" if seed is None else f"shuffled batches, seed {seed}"
        self.identity = f"{count} samples in {self.settings}"

    def _arrange(self, lap: int) -> tuple[np.ndarray, np.ndarray]:
        edges = np.arange(self._packs + 1)
        return edges[:-1] if self._seed is None else shuffle_keys(edges[:-1], self._seed, lap).argsort(), edges

    def steps_left(self, cursor: Cursor, num_batches: int) -> int:
        whole = self._packs_left(cursor) // (num_batches * self.per_batch)
        return whole if whole and self._drop_last else super().steps_left(cursor, num_batches)


class LengthOrder(BatchOrder):
    """Each pass sorts the samples by length, with ties in a new order, cuts them into packs and shuffles those."""

    def __init__(self, sizes: np.ndarray, per_batch: int, seed: int, most_tokens: int, most_samples: int) -> None:
        """A sample takes `sizes` positions, and the last two are the limits of a pack."""
        self._sizes, self._seed, self._most = sizes, seed, (most_tokens, most_samples)
        self._places, self._sorted_edges = self._cut(np.sort(sizes)[::-1])
        super().__init__(len(self._sorted_edges) - 1, per_batch)

    def _cut(self, descending: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
        """An index that puts samples of these sizes pack by pack, and the packs' edges."""
        raise NotImplementedError

    def _arrange(self, lap: int) -> tuple[np.ndarray, np.ndarray]:
        ids, sizes = self._by_length(lap)[self._places], np.diff(self._sorted_edges)
        packs = shuffle_keys(np.arange(len(sizes)), self._seed, lap, 1).argsort()
        edges = np.concatenate([[0], sizes[packs].cumsum()])
        return ids[np.arange(len(ids)) + np.repeat(self._sorted_edges[packs] - edges[:-1], sizes[packs])], edges

    def _by_length(self, lap: int) -> np.ndarray:
        """All samples, longest first, with ties in that pass's order."""
        return self._longest_first(shuffle_keys(np.arange(len(self._sizes)), self._seed, lap).argsort())

    def _longest_first(self, ids: np.ndarray) -> np.ndarray:
        return ids[self._sizes[ids].argsort(kind="stable")[::-1]]

    def curriculum_order(self, options: CurriculumOptions, samples: Samples) -> CurriculumOrder:
        return CurriculumOrder(options, samples, 1)

    def draw_admitted(self, curriculum: CurriculumOrder, cursor: Cursor, step: int, num_batches: int) -> Draw:
        """As many of the curriculum's next samples as fit in `num_batches` batches."""
        runs, samples, tokens, stream = [], 0, 0, curriculum.admitted(cursor, step)
        packs, (most_tokens, most_samples) = num_batches * self.per_batch, self._most
        while tokens <= packs * most_tokens and samples <= packs * most_samples:
            runs.append(next(stream))
            samples += len(runs[-1][2])
            tokens += int(self._sizes[runs[-1][2]].sum())
        sizes = self._sizes[np.concatenate([ids for _, _, ids in runs])]

        def packs_for(count: int) -> int:
            return len(self._cut(np.sort(sizes[:count])[::-1])[1]) - 1

        ids, cursor = take(runs, bisect.bisect_right(range(1, len(sizes) + 1), packs, key=packs_for))
        ids = self._longest_first(ids)
        places, edges = self._cut(self._sizes[ids])
        return Draw(spread(ids[places], edges, num_batches, ids), cursor)


def lengths_of(samples: Samples, analysis: Analysis, metric: str) -> np.ndarray:
    values = samples.values(analysis, metric)
    if len(bad := np.flatnonzero((values < 0) | (values != np.floor(values)))):
        raise ValueError(
            f"Metric {metric!r} is not a length: it is {values[bad[0]]} for {samples.name(bad[0])}. "
            "Name one that counts tokens, with metric=."
        )
    return values


def sizes_within(option: str, limit: int, lengths: np.ndarray, samples: Samples, unit: int = 1) -> np.ndarray:
    """The positions that each sample takes, in the narrowest dtype, which NumPy sorts in linear time."""
    sizes = -(-np.maximum(lengths, 1).astype(np.float64) // unit) * unit
    if too_long := np.count_nonzero(sizes > limit):
        raise ValueError(
            f"{option}={limit} is too few for {too_long:,} of the samples: {samples.name(sizes.argmax())} takes "
            f"{sizes.max():.0f}. Raise {option}, shorten them, or leave them out with Select."
        )
    return sizes.astype(np.min_scalar_type(limit))
