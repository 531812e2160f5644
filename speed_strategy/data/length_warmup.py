"""Shortens a batch's sequences to the step's length."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from speed_strategy.config import unknown_name_message
from speed_strategy.data.batches import Key, entries, map_entries, padding_mask, sequences
from speed_strategy.data.schedule import Schedule, ScheduleLike

_MODES = ("truncate", "reshape")
_IGNORED_LABEL = -100


class LengthWarmupOptions:
    def __init__(
        self, schedule: ScheduleLike, *, mode: str = "truncate", keys: Sequence[str | int] | None = None
    ) -> None:
        """A batch that is longer than the schedule says is cut to that length.

        Args:
            schedule: The length at each step.
            mode: "truncate" keeps each sequence's start; "reshape" makes a row of each complete piece of it.
            keys: The batch's entries to cut, by key or position. By default, every tensor whose first two sizes
                are those of `input_ids`, or of the first tensor that has two.
        """
        self.schedule, self.mode = Schedule.of(schedule), mode
        if mode not in _MODES:
            raise ValueError(unknown_name_message("mode", str(mode), _MODES))
        if keys is not None and (isinstance(keys, str) or not isinstance(keys, Sequence) or not keys):
            raise TypeError(f"keys must be a list of the batch's keys or positions, but is {keys!r}.")
        self.keys = None if keys is None else tuple(keys)
        for step in (1, *(last + 1 for last in self.schedule.until or ())):
            self.length(step)

    # Not set in __init__, since stored pickles lack it.
    @cached_property
    def _matched(self) -> dict[tuple[int, Key], set[bool]]:
        """For each entry, whether it has been as long as the tokens, and whether it has been of another length."""
        return defaultdict(set)

    @property
    def main_key(self) -> Key:
        return self.keys[0] if self.keys else "input_ids"

    def length(self, step: int) -> int:
        if (length := int(self.schedule(step))) < 1:
            raise ValueError(f"The sequence length at step {step} is {length}. The schedule must give at least 1.")
        return length

    def shorten(self, batch: Any, step: int) -> Any:
        """The batch for `step`. The one given is not changed."""
        tokens, length = self._tokens(batch), self.length(step)
        if self.keys is None:
            self._require_no_chance_match(batch, tokens, length)
        if tokens.shape[1] <= length:
            return batch
        if any(str(key).startswith("cu_seq") for key, _ in entries(batch)):
            raise ValueError(
                "SequenceLengthWarmup can't cut a batch that is flattened into one row with cu_seq_lens. "
                "Use a collate_fn that pads."
            )
        mask, keys = padding_mask(batch, tokens), self.keys
        if keys and "input_ids" in keys and mask is not None:
            keys += ("attention_mask",)
        cut = _Cut(tokens, mask, length, self.mode, keys)
        short = map_entries(batch, cut)
        for key, labels in entries(short):
            if key == "labels" and isinstance(labels, torch.Tensor) and (labels == _IGNORED_LABEL).all():
                warnings.warn(
                    "SequenceLengthWarmup cut off all of a batch's labels, so its mean loss is NaN. "
                    "Start the schedule above the prompts' length.",
                    stacklevel=2,
                )
        return short

    def _require_no_chance_match(self, batch: Any, tokens: torch.Tensor, length: int) -> None:
        rows, width = tokens.shape[:2]
        for place, (key, value) in enumerate(entries(batch)):
            # A square mask is told by its last two sizes.
            if (
                not isinstance(value, torch.Tensor)
                or value.ndim < 2
                or value.shape[-2:] == (width, width) != value.shape
            ):
                continue
            matched = self._matched[place, key]
            if len(value) == rows and (value.shape[1] != width or width > length):
                matched.add(value.shape[1] == width)
            if len(matched) > 1:
                raise ValueError(
                    f"SequenceLengthWarmup can't tell whether to cut the batch's entry {key!r}, which is as long as "
                    'the tokens only in some batches. Name the entries to cut, as in keys=["input_ids"].'
                )

    def _tokens(self, batch: Any) -> torch.Tensor:
        found = {key for key, value in entries(batch) if isinstance(value, torch.Tensor) and value.ndim > 1}
        for key in self.keys or ():
            if key not in found:
                raise ValueError(
                    f"SequenceLengthWarmup's keys name {key!r}, which is no tensor of sequences in the batch. "
                    f"Those are: {sorted(found, key=str)}."
                )
        if (tokens := sequences(batch, self.main_key)) is None:
            raise ValueError(
                f"SequenceLengthWarmup finds no sequences in a batch of type {type(batch).__name__}. It needs a tensor "
                "of shape (samples, length, ...), alone or in tuples, lists, dicts and dataclasses."
            )
        return tokens


class _Cut:
    """Which row each new row comes from, and at which column it starts. Called on each entry of the batch."""

    def __init__(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, length: int, mode: str, keys: Sequence[Key] | None
    ) -> None:
        self._count, self._width = tokens.shape[:2]
        self._keys, self._keeps_rows = keys, mode == "truncate"
        pieces = 1 if self._keeps_rows else self._width // length
        rows = torch.arange(self._count).repeat_interleave(pieces)
        columns = torch.arange(pieces * length).view(pieces, length).repeat(self._count, 1)
        if mask is not None:
            mask = mask.cpu()
            # With padding on the left, a row's start is its first real token.
            columns += mask.byte().argmax(1).clamp(max=self._width - pieces * length)[rows, None]
            if not self._keeps_rows and (real := mask[rows[:, None], columns].any(1)).any():
                rows, columns = rows[real], columns[real]
        self._rows, self._columns = rows, columns

    def __call__(self, key: Key, value: Any) -> Any:
        rows, columns = self._rows, self._columns
        if isinstance(value, torch.Tensor) and value.ndim > 1 and (self._keys is None or key in self._keys):
            # An entry may have one row that stands for all, as position_ids often has.
            shared = len(value) == 1 and (key == "position_ids" or "mask" in str(key) or self._keys is not None)
            if len(value) == self._count or shared:
                full = value.expand(self._count, *value.shape[1:])
                if self._is_square_mask(key, value):
                    blocks = full[rows[:, None, None], ..., columns[:, :, None], columns[:, None, :]]
                    return blocks.movedim((1, 2), (-2, -1)).contiguous()
                if value.shape[1] == self._width:
                    return full[rows[:, None], columns]
            if self._keys is not None:
                raise ValueError(
                    f"SequenceLengthWarmup's keys name {key!r}, whose shape {list(value.shape)} doesn't start with the "
                    f"batch's {self._count} rows of {self._width}."
                )
        return value if self._keeps_rows else self._repeated(value)

    def _is_square_mask(self, key: Key, value: torch.Tensor) -> bool:
        if value.ndim < 3 or value.shape[-2:] != (self._width, self._width):
            return False
        # Embeddings that happen to be as wide as they are long have this shape too.
        return "mask" in str(key) or value.dtype == torch.bool or value.shape[1] != self._width

    def _repeated(self, value: Any) -> Any:
        """What belongs to an entire sample, such as its class, goes with each of its pieces."""
        if isinstance(value, torch.Tensor | np.ndarray):
            return value[self._rows.numpy()] if value.ndim and len(value) == self._count else value
        if isinstance(value, list | tuple) and len(value) == self._count:
            return type(value)(value[row] for row in self._rows.tolist())
        return value
