"""Cuts tokenised documents into sequences. Only their places are in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from speed_strategy.data.fingerprint import hash_arrays
from speed_strategy.data.order import shuffle_keys
from speed_strategy.data.packing.fit import best_fit
from speed_strategy.recipe.data.cache import Corpus

IGNORED_LABEL = -100
# Examples that are packed together fill at least so many sequences, since the last of them may be nearly empty.
_FEWEST_FILLED = 32

Sample = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Rows:
    """A dataset of sequences, each of which is one or more stretches of the corpus.

    Attributes:
        starts: Where each stretch starts in the corpus.
        lengths: The tokens in each stretch.
        firsts: The first stretch of each sequence, and then the end of the last. None if each is one stretch.
        width: What a batch is padded to. None for its longest sequence.
        shortened: How many examples lost their ends.
        unanswered: How many were left out, since no target would be left.
        pairs: Whether each sequence is a chosen example and then a rejected one. The two counts are then of pairs.
        runs_on: Whether the sequences are cut from one long text. Otherwise no stretch sees another.
        order: The order of the stretches that `firsts` counts in. None for that of `starts`.
    """

    corpus: Corpus
    starts: np.ndarray
    lengths: np.ndarray
    firsts: np.ndarray | None = None
    width: int | None = None
    shortened: int = 0
    unanswered: int = 0
    pairs: bool = False
    runs_on: bool = False
    order: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.starts) if self.firsts is None else len(self.firsts) - 1

    def __getitem__(self, index: int) -> Sample:
        stretches = list(self.take([range(len(self))[index]]).stretches())
        ids = np.concatenate([self.corpus.ids[stretch] for stretch in stretches], dtype=np.int64)
        sample = {"input_ids": ids, "labels": ids}
        is_joined, targets = self.firsts is not None and not self.runs_on, self.corpus.targets
        if is_joined or targets is not None:
            positions = np.concatenate([np.arange(stretch.stop - stretch.start) for stretch in stretches])
            # An example's first token doesn't follow from the example before it.
            learnt = positions > 0
            if targets is not None:
                learnt &= np.concatenate([targets[stretch] for stretch in stretches])
            sample["labels"] = np.where(learnt, ids, IGNORED_LABEL)
            if is_joined:
                # Where positions start again, attention is kept from reaching back.
                sample["position_ids"] = positions
        return {key: torch.from_numpy(values).long() for key, values in sample.items()}

    def take(self, sequences: Sequence[int] | np.ndarray) -> "Rows":
        places, firsts = np.asarray(sequences, np.int64), None
        if self.firsts is not None:
            counts = self.firsts[places + 1] - self.firsts[places]
            firsts = np.concatenate([[0], counts.cumsum()])
            places = np.repeat(self.firsts[places] - firsts[:-1], counts) + np.arange(firsts[-1])
        if self.order is not None:
            places = self.order[places]
        return replace(self, starts=self.starts[places], lengths=self.lengths[places], firsts=firsts, order=None)

    def span(self, start: int, stop: int) -> "Rows":
        """Without a copy where it can, since a corpus of text may have very many sequences."""
        if self.firsts is None:
            return replace(self, starts=self.starts[start:stop], lengths=self.lengths[start:stop])
        return self.take(np.arange(start, stop))

    def unpacked(self) -> "Rows":
        """With a sequence for each stretch."""
        return replace(self, firsts=None, order=None, width=None)

    def stretches(self) -> Iterator[slice]:
        """In the order of `starts`."""
        return (slice(start, start + length) for start, length in zip(self.starts, self.lengths, strict=True))

    def sequence_lengths(self) -> np.ndarray:
        lengths = self.lengths if self.order is None else self.lengths[self.order]
        return lengths if self.firsts is None else np.add.reduceat(lengths, self.firsts[:-1])

    def digest(self) -> str:
        """Of which stretches are in which sequence."""
        return hash_arrays(*(each for each in (self.starts, self.lengths, self.firsts, self.order) if each is not None))

    def count_tokens(self) -> int:
        return int(self.lengths.sum())

    def count_targets(self) -> int:
        targets = self.corpus.targets
        assert targets is not None
        return sum(int(np.count_nonzero(targets[stretch][1:])) for stretch in self.stretches())


def pack(corpus: Corpus, length: int, joins: bool, pairs: bool = False) -> Rows:
    """Sequences of up to `length` tokens. With `joins`, texts run on from one to the next. Examples are one to each."""
    if corpus.targets is None and joins:
        count = len(corpus.ids) // length
        starts = np.arange(count, dtype=np.int64) * length
        return Rows(corpus, starts, np.broadcast_to(np.int64(length), count), runs_on=True)
    sizes = np.diff(corpus.ends, prepend=0)
    if corpus.targets is None:
        return _in_pieces(corpus, sizes, length)
    return _examples(corpus, corpus.targets, sizes, length, pairs)


def join_examples(rows: Rows, length: int) -> Rows:
    """Best fit puts equal lengths side by side, so where examples repeat, each lap of them is packed on its own."""
    repeats = np.unique(rows.starts, return_counts=True)[1].max()
    laps = np.clip(rows.count_tokens() // (_FEWEST_FILLED * length), 1, repeats)
    orders, counts = [], []
    for lap in np.array_split(np.arange(len(rows)), laps):
        order, edges = best_fit(rows.lengths[lap], length)
        orders.append(lap[order])
        counts.append(np.diff(edges))
    order, sizes = np.concatenate(orders), np.concatenate(counts)
    # A length warm-up keeps a sequence's start, which would always be its longest example.
    order = order[np.lexsort([shuffle_keys(order, 0), np.repeat(np.arange(len(sizes)), sizes)])]
    return replace(rows, order=order, firsts=np.concatenate([[0], sizes.cumsum()]), width=length)


def join_in_order(rows: Rows, length: int) -> Rows:
    """Each sequence takes the next examples while they fit. A stored run's position may be among these."""
    totals, firsts = np.concatenate([[0], np.cumsum(rows.lengths)]), [0]
    while firsts[-1] < len(rows):
        firsts.append(int(totals.searchsorted(totals[firsts[-1]] + length, side="right")) - 1)
    return replace(rows, firsts=np.array(firsts), width=length)


def concatenate(parts: Sequence[Rows]) -> Rows:
    """All are of one corpus, and not yet joined."""
    firsts = None
    if parts[0].firsts is not None:
        firsts = np.concatenate([[0], *(np.diff(rows.firsts) for rows in parts if rows.firsts is not None)]).cumsum()
    starts, lengths = np.concatenate([rows.starts for rows in parts]), np.concatenate([rows.lengths for rows in parts])
    return replace(parts[0], starts=starts, lengths=lengths, firsts=firsts)


def documents_of(rows: Rows) -> Rows:
    """A sequence for each document, dialogue or pair, of what `pack` has taken of it."""
    corpus = rows.corpus
    if rows.pairs:
        return rows
    if rows.runs_on:
        start, stop = rows.starts[0], rows.starts[-1] + rows.lengths[-1]
        # The end of a source fills no sequence, but may once the documents have moved up.
        ends = corpus.ends[np.subtract(corpus.parts, 1)]
        if (end := ends[ends.searchsorted(stop)]) - stop < rows.lengths[-1]:
            stop = end
        edges = np.union1d([start, stop], corpus.ends.clip(start, stop))
        return replace(rows, starts=edges[:-1], lengths=np.diff(edges))
    numbers = corpus.ends.searchsorted(rows.starts, side="right")
    numbers -= corpus.sequels.searchsorted(numbers, side="right")
    return replace(rows, firsts=np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)))


def from_documents(documents: Rows, length: int) -> Rows:
    """What `pack` would have made of only these."""
    if not documents.runs_on:
        return documents if documents.pairs else documents.unpacked()
    offsets = np.concatenate([[0], documents.lengths.cumsum()])
    cuts = np.arange(0, offsets[-1] + 1, length)
    edges = np.union1d(offsets[offsets < cuts[-1]], cuts)
    numbers = offsets.searchsorted(edges[:-1], side="right") - 1
    starts = documents.starts[numbers] + edges[:-1] - offsets[numbers]
    return replace(documents, starts=starts, lengths=np.diff(edges), firsts=edges.searchsorted(cuts))


def _in_pieces(corpus: Corpus, sizes: np.ndarray, length: int) -> Rows:
    counts = -(-sizes // length)
    numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(corpus.ends - sizes, counts) + numbers * length
    lengths = np.minimum(np.repeat(corpus.ends, counts) - starts, length)
    # One token alone has no next one to predict.
    return Rows(corpus, starts[lengths > 1], lengths[lengths > 1])


def _examples(corpus: Corpus, targets: np.ndarray, sizes: np.ndarray, length: int, pairs: bool) -> Rows:
    """An example is never split: its second part would be an answer without the question."""
    rows = Rows(corpus, corpus.ends - sizes, np.minimum(sizes, length))
    kept = np.fromiter((targets[stretch][1:].any() for stretch in rows.stretches()), bool, len(rows))
    each = 2 if pairs else 1
    whole = kept.reshape(-1, each).all(axis=1)
    shortened = int((sizes.reshape(-1, each)[whole] > length).any(axis=1).sum())
    kept = whole.repeat(each)
    firsts = np.arange(0, kept.sum() + 1, 2) if pairs else None
    return Rows(corpus, rows.starts[kept], rows.lengths[kept], firsts, None, shortened, int((~whole).sum()), pairs)
