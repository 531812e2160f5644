"""Moves the tokens of a padded batch, one sample to a row, into rows of several samples."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from speed_strategy.data.batches import Key, entries, map_entries, padding_mask, sequences

IGNORED_LABEL = -100
_ANALYSE_AGAIN = "Analyse the samples as the collate_fn returns them, and let it only pad."


class Targets(NamedTuple):
    """What keeps a step's loss from counting padding, or a token as a target of the sample before it.

    Attributes:
        shifted: Whether each token is a target of the one before it. A sample's first label then becomes padding.
        in_masks: Whether its first value in the batch's other entries does too, such as a mask for the loss.
        in_cross_entropy: Whether `F.cross_entropy` has to leave them out, as when the tokens are their own labels.
    """

    shifted: bool = False
    in_masks: bool = False
    in_cross_entropy: bool = False


@dataclass(frozen=True)
class Layout:
    """For each place of the new rows: its sample's number or -1, and its token's position in that sample."""

    segments: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray, rows: np.ndarray, width: int) -> "Layout":
        """Sample i has `counts[i]` tokens and goes into `rows[i]`, which never falls."""
        before = counts.cumsum() - counts
        starts = rows * width + before - before[rows.searchsorted(rows)]
        samples = np.arange(len(counts)).repeat(counts)
        within = np.arange(len(samples)) - before[samples]
        segments, positions = np.full((rows[-1] + 1, width), -1), np.zeros((rows[-1] + 1, width), np.int64)
        places = starts[samples] + within
        segments.reshape(-1)[places], positions.reshape(-1)[places] = samples, within
        return cls(segments, positions)

    def __getitem__(self, rows: slice) -> "Layout":
        return Layout(self.segments[rows], self.positions[rows])


def fill_rows(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each sample's row, if they are filled one after another."""
    rows, row, used = [], 0, 0
    for length in lengths.tolist():
        if used + length > capacity:
            row, used = row + 1, 0
        used += length
        rows.append(row)
    return np.array(rows)


class Padding:
    """What batches have shown of a collate_fn's padding. A batch of equally long samples shows nothing."""

    def __init__(self) -> None:
        self.on_left: bool | None = None
        # By an entry's place among the batch's.
        self.values: dict[int, Tensor] = {}


class PaddedBatch:
    """Sample i has `counts[i]` tokens, of which the first is at `starts[i]` among those of all rows."""

    def __init__(self, batch: Any, lengths: np.ndarray, padding: Padding) -> None:
        if (tokens := sequences(batch)) is None or len(tokens) != len(lengths):
            found = "no tensor of sequences" if tokens is None else f"a tensor of shape {list(tokens.shape)}"
            raise ValueError(
                f"Packing needs a row for each of a batch's {len(lengths)} samples, but the collate_fn returns "
                f"{found}. Use one that pads."
            )
        self._batch, self._tokens, self._padding = batch, tokens, padding
        self._entries = {
            place: value.expand(len(tokens), *value.shape[1:])
            for place, (name, value) in enumerate(entries(batch))
            if self._follows_tokens(name, value)
        }
        self.has_positions = any(name == "position_ids" and value is not None for name, value in entries(batch))
        width = tokens.shape[1]
        if (mask := padding_mask(batch, tokens)) is None:
            self.counts, columns = self._found_by_lengths(lengths)
        else:
            self.counts, columns = self._found_by_mask(mask.cpu().numpy(), lengths)
        self.starts = np.arange(len(lengths)) * width + columns
        shortest = int(self.counts.argmin())
        # The place next to a shifted sample has one of its tokens.
        if not padding.values and self.counts[shortest] < width - (self._next_tokens is not None):
            column = 0 if columns[shortest] else -1
            padding.values = {place: value[shortest, column].clone() for place, value in self._entries.items()}

    def _follows_tokens(self, name: Key, value: Any) -> bool:
        samples, width = self._tokens.shape[:2]
        if isinstance(value, Tensor) and value.ndim > 1 and value.shape[1] == width:
            is_square = (
                value.ndim > 2 and value.shape[-1] == width and ("mask" in str(name) or value.dtype == torch.bool)
            )
            if len(value) in (1, samples) and not is_square:
                return True
        if isinstance(value, Tensor | np.ndarray) and value.ndim:
            what = f"has the shape {list(value.shape)}"
        elif isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
            what = f"is a {type(value).__name__}"
        else:
            return False
        raise ValueError(
            f"Packing can't put the batch's entry {name!r} into rows: it {what}, and not a tensor with a value for "
            f"each token, [{samples}, {width}]. Leave it out of the batch. If the step needs it, as it does a label "
            "for each sample, use TokenBudget."
        )

    @cached_property
    def _next_tokens(self) -> Tensor | None:
        """The targets, if the collate_fn has cut each sample into inputs and targets that are a token shorter."""
        tokens = self._tokens
        for other in self._entries.values():
            if other.shape == tokens.shape and other.dtype == tokens.dtype:
                is_next, is_own = (other[:, :-1] == each for each in (tokens[:, 1:], tokens[:, :-1]))
                if (is_next & ~is_own).sum() > (~is_next & (other[:, :-1] > 0)).sum():
                    return other
        return None

    def _found_by_mask(self, mask: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts, columns = mask.sum(1), mask.argmax(1)
        wrong = counts != lengths
        if wrong.any() and self._next_tokens is not None:
            wrong &= counts != lengths - 1
        if wrong.any():
            raise ValueError(
                f"By Packing's analysis a sample has {lengths[wrong][0]} tokens, but by the batch's attention_mask it "
                f"has {counts[wrong][0]}. {_ANALYSE_AGAIN}"
            )
        if (mask != _spans(columns, counts, mask.shape[1])).any():
            raise ValueError("Packing can't keep a gap inside a sample's attention_mask. Use TokenBudget.")
        return counts, columns

    def _found_by_lengths(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width, longest = self._tokens.shape[1], int(lengths.max())
        counts = (lengths - 1).clip(0) if longest == width + 1 and self._next_tokens is not None else lengths
        if counts.max() > width:
            raise ValueError(
                f"By Packing's analysis a sample has {longest} tokens, but the batch's rows have only {width}. "
                f"{_ANALYSE_AGAIN}"
            )
        targets = self._next_tokens if counts is not lengths else dict(entries(self._batch)).get("labels")
        on_right = _is_padding(self._tokens, _spans(0 * counts, lengths, width))
        on_right &= targets is None or _is_padding(targets, _spans(0 * counts, counts, width))
        on_left = _is_padding(self._tokens, _spans(width - counts, counts, width))
        sides = [side for side, fits in ((False, on_right), (True, on_left)) if fits]
        if not sides or self._padding.on_left not in (None, *sides):
            raise ValueError(
                "A batch has more than padding beyond the lengths in Packing's analysis: that is of other samples, or "
                f"the collate_fn adds tokens. {_ANALYSE_AGAIN}"
            )
        if len(sides) == 1:
            self._padding.on_left = sides[0]
        # One place of padding looks like a token, unless it is the usual 0.
        elif self._padding.on_left is None and counts.min() < width and self._tokens[counts.argmin(), -1].any():
            raise ValueError("Packing can't tell on which side this batch is padded. Give it an attention_mask.")
        return counts, (width - counts) * bool(self._padding.on_left)

    def packed(self, layout: Layout, targets: Targets) -> Any:
        return self.gathered(self.starts[layout.segments] + layout.positions, layout, targets)

    def gathered(self, sources: np.ndarray, layout: Layout, targets: Targets, all_count: bool = False) -> Any:
        """The batch with the tokens from `sources`. With `all_count`, it hides none of them from the loss."""
        is_padding = torch.from_numpy(layout.segments < 0)
        is_first_or_padding = torch.from_numpy(layout.positions == 0)
        index = torch.from_numpy(np.where(layout.segments < 0, sources[0, 0], sources).reshape(-1))
        places = itertools.count()

        def gather(name: Key, given: Any) -> Any:
            if (value := self._entries.get(place := next(places))) is None:
                return given
            rows = value.flatten(0, 1).index_select(0, index.to(value.device)).unflatten(0, sources.shape)
            filler = self._padding.values.get(place, _usual_padding(name, given is self._tokens, rows))
            if all_count and rows.ndim == 2:
                rows[(rows == filler) | (rows < 0)] = value.max().clamp(min=0).to(rows.dtype)
            is_input = (given is self._tokens and name != "labels") or name == "position_ids"
            is_labels = name == "labels" or (rows.ndim == 2 and not rows.is_floating_point() and filler < 0)
            hides_first = targets.shifted and not is_input and (is_labels or targets.in_masks)
            rows[is_first_or_padding if hides_first else is_padding] = filler
            return rows.pin_memory() if given.is_pinned() else rows

        return map_entries(self._batch, gather)


def _usual_padding(name: Key, is_tokens: bool, rows: Tensor) -> Any:
    if name == "labels" and rows.dtype.is_signed:
        return IGNORED_LABEL
    return rows[0, 0].clone() if is_tokens else 0


def _is_padding(value: Tensor, real: np.ndarray) -> bool:
    rest = value[torch.from_numpy(~real)]
    return bool((rest == rest[:1]).all())


def _spans(starts: np.ndarray, counts: np.ndarray, width: int) -> np.ndarray:
    columns = np.arange(width)
    return (columns >= starts[:, None]) & (columns < (starts + counts)[:, None])
