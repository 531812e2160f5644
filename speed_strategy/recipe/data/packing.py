"""Cuts tokenised documents into sequences. Only their places are in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from speed_strategy.recipe.data.cache import Corpus

IGNORED_LABEL = -100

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
    """

    corpus: Corpus
    starts: np.ndarray
    lengths: np.ndarray
    firsts: np.ndarray | None = None
    width: int | None = None
    shortened: int = 0
    unanswered: int = 0
    pairs: bool = False

    def __len__(self) -> int:
        return len(self.starts) if self.firsts is None else len(self.firsts) - 1

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        stretches = list(self.span(index, index + 1).stretches())
        ids = np.concatenate([self.corpus.ids[stretch] for stretch in stretches], dtype=np.int64)
        sample = {"input_ids": ids, "labels": ids}
        if (targets := self.corpus.targets) is not None:
            positions = np.concatenate([np.arange(stretch.stop - stretch.start) for stretch in stretches])
            # An example's first token doesn't follow from the example before it.
            learnt = np.concatenate([targets[stretch] for stretch in stretches]) & (positions > 0)
            sample["labels"] = np.where(learnt, ids, IGNORED_LABEL)
            if self.firsts is not None:
                # Where positions start again, transformers keeps attention from reaching back.
                sample["position_ids"] = positions
        return {key: torch.from_numpy(values).long() for key, values in sample.items()}

    def span(self, start: int, stop: int) -> "Rows":
        firsts = None
        if self.firsts is not None:
            firsts = self.firsts[start : stop + 1] - self.firsts[start]
            start, stop = self.firsts[start], self.firsts[stop]
        return replace(self, starts=self.starts[start:stop], lengths=self.lengths[start:stop], firsts=firsts)

    def stretches(self) -> Iterator[slice]:
        return (slice(start, start + length) for start, length in zip(self.starts, self.lengths, strict=True))

    def sequence_lengths(self) -> np.ndarray:
        return self.lengths if self.firsts is None else np.add.reduceat(self.lengths, self.firsts[:-1])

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
        return Rows(corpus, np.arange(count, dtype=np.int64) * length, np.broadcast_to(np.int64(length), count))
    sizes = np.diff(corpus.ends, prepend=0)
    if corpus.targets is None:
        return _in_pieces(corpus, sizes, length)
    return _examples(corpus, corpus.targets, sizes, length, pairs)


def join_examples(rows: Rows, length: int) -> Rows:
    """Each sequence takes the next examples for as long as they fit."""
    totals, firsts = np.concatenate([[0], np.cumsum(rows.lengths)]), [0]
    while firsts[-1] < len(rows):
        firsts.append(int(totals.searchsorted(totals[firsts[-1]] + length, side="right")) - 1)
    return replace(rows, firsts=np.array(firsts), width=length)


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
