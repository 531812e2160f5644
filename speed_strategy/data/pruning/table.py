"""Each sample's last loss. A rank's new ones stay on its device until `merge`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from speed_strategy.ranks import gather_objects

# A device allocates 512 bytes for the smallest tensor, so this many batches' records are joined.
_JOINED = 256


class Record(NamedTuple):
    """`sums` is [2, samples]: each one's summed loss, and how many terms that has. It is filled after it is added."""

    steps: np.ndarray
    ids: np.ndarray
    sums: Tensor


class LossTable:
    def __init__(self, count: int = 0) -> None:
        # A size of 0 means that training has given the sample no loss yet.
        self.losses, self.sizes = np.zeros((2, count), np.float32)
        self._older: list[Record] = []
        self._newer: list[Record] = []

    def __len__(self) -> int:
        return len(self.losses)

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's workers may be sent the trainer, and must not be sent a GPU's tensors."""
        return vars(self) | {"_older": [], "_newer": []}

    def add(self, record: Record) -> None:
        if len(self._newer) == _JOINED:
            self._older.append(_joined(self._newer))
            self._newer = []
        self._newer.append(record)

    def merge(self, world_size: int) -> None:
        """All ranks must call this. A sample gets the mean of its last step, however that was split among them."""
        own = [record._replace(sums=record.sums.cpu()) for record in self._older]
        if self._newer:
            own.append((newer := _joined(self._newer))._replace(sums=newer.sums.cpu()))
        self._older, self._newer = [], []
        ranks = gather_objects(world_size, [(steps, ids, sums.double().numpy()) for steps, ids, sums in own])
        if not (records := [record for rank in ranks for record in rank]):
            return
        steps, ids, sums = (np.concatenate(parts, axis=-1) for parts in zip(*records, strict=True))
        steps, ids, sums = (each[..., sums[1] > 0] for each in (steps, ids, sums))
        samples, places = np.unique(ids, return_inverse=True)
        last = np.zeros(len(samples), steps.dtype)
        np.maximum.at(last, places, steps)
        latest = steps == last[places]
        totals, sizes = (np.bincount(places[latest], row[latest], len(samples)) for row in sums)
        with np.errstate(over="ignore"):
            self.losses[samples], self.sizes[samples] = totals / sizes, sizes

    def state_dict(self) -> dict[str, Tensor]:
        """As of the last `merge`. They are tensors since torch's safe loader refuses numpy's arrays."""
        return {"losses": torch.tensor(self.losses), "sizes": torch.tensor(self.sizes)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "LossTable":
        table = cls()
        if "losses" in state:
            table.losses, table.sizes = (state[name].cpu().numpy().copy() for name in ("losses", "sizes"))
        return table


def _joined(records: list[Record]) -> Record:
    steps, ids, sums = zip(*records, strict=True)
    return Record(np.concatenate(steps), np.concatenate(ids), torch.cat(sums, 1))
