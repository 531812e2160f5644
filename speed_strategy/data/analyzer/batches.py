"""Consecutive samples of a dataset as one batch, and the ids that a batch gives its samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from speed_strategy.data.fingerprint import to_numpy
from speed_strategy.data.metrics import ExactDuplicate, TokenMetric, Tokens
from speed_strategy.data.rows import IndexedDataset


class _Samples(list[Any]):
    """A batch that was not collated."""


@dataclass(frozen=True, eq=False)
class Batches:
    """Reads what a DataLoader would, but in one slice where the dataset is made of arrays."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None

    def reader_for(self, function: Callable[[Any], Any]) -> Callable[[int, int], Any]:
        if isinstance(function, ExactDuplicate):
            return self.whole
        return self.tokens if self.collate_fn is None and isinstance(function, TokenMetric) else self.collated

    def collated(self, start: int, stop: int) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(self._samples(start, stop))
        # Copies, as collating makes: a metric function may write to its batch.
        if type(self.dataset) is TensorDataset:
            return [tensor[start:stop].clone() for tensor in self.dataset.tensors]
        if type(self.dataset) is torch.Tensor:
            return self.dataset[start:stop].clone()
        if type(self.dataset) in (np.ndarray, np.memmap) and self.dataset.dtype.kind in "biuf":
            return torch.from_numpy(np.array(self.dataset[start:stop]))
        samples = self._samples(start, stop)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"Samples {start} to {stop - 1} don't make a batch ({error}). Give a collate_fn, or batch_size=1."
            ) from error

    def tokens(self, start: int, stop: int) -> Any:
        """For the built-in metrics when there is no collate_fn. Samples may differ in length."""
        if type(self.dataset) is IndexedDataset and self.dataset.flat.dtype.kind != "f":
            return Tokens(self.dataset.span(start, stop), self.dataset.lengths[start:stop])
        if type(self.dataset) is TensorDataset:
            return self.dataset.tensors[0][start:stop]
        if type(self.dataset) in (torch.Tensor, np.ndarray, np.memmap) and self.dataset.ndim == 2:
            return self.dataset[start:stop]
        samples = self._samples(start, stop)
        batch: dict[str, Any] = {"input_ids": Tokens.of_samples(samples)}
        if isinstance(samples[0], Mapping) and "index" in samples[0]:
            batch["index"] = np.stack([to_numpy(sample["index"]) for sample in samples])
        return batch

    def whole(self, start: int, stop: int) -> Any:
        """The samples as they are. A collate_fn may pad them, and so make equal ones differ from batch to batch."""
        if type(self.dataset) is IndexedDataset and self.dataset.flat.dtype.kind != "f":
            return self.tokens(start, stop)
        return _Samples(self._samples(start, stop))

    def _samples(self, start: int, stop: int) -> list[Any]:
        if read_many := getattr(self.dataset, "__getitems__", None):
            return read_many(list(range(start, stop)))
        return [self.dataset[position] for position in range(start, stop)]


def ids_in(batch: Any, count: int) -> np.ndarray | None:
    """The batch's `index`, or the first column of it, as Megatron's datasets give it."""
    if isinstance(batch, _Samples) and isinstance(batch[0], Mapping) and "index" in batch[0]:
        batch = {"index": np.stack([to_numpy(sample["index"]) for sample in batch])}
    if not isinstance(batch, Mapping) or "index" not in batch:
        return None
    ids = to_numpy(batch["index"])
    return as_sample_ids(ids.reshape(len(ids), -1)[:, 0] if ids.ndim > 1 else ids, count, 'batch["index"]')


def as_sample_ids(value: Any, count: int, what: str) -> np.ndarray:
    ids = to_numpy(value)
    if ids.shape != (count,) or ids.dtype.kind not in "iu":
        raise ValueError(
            f"{what} must hold an integer id for each of {count:,} samples, but is {ids.dtype}{list(ids.shape)}."
        )
    ids = ids.astype(np.int64)
    if ids.min() < 0:
        raise ValueError(f"{what} holds {ids.min()}, but sample ids start at 0.")
    return ids
