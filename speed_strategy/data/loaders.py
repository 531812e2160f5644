"""Gives the user's DataLoader another order of samples, and keeps all else about it."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

T = TypeVar("T")


def call_in_worker(loader: DataLoader, function: Callable[[Any], T]) -> T:
    """`function(dataset)`, in a process that is set up like the loader's workers.

    Many datasets open a file at their first read, or in `worker_init_fn`. Had this process read one, the workers
    would inherit that file, move each other's position in it and load wrong samples.
    """
    (result,) = DataLoader(
        loader.dataset,
        batch_sampler=[[0]],
        collate_fn=partial(_on_workers_dataset, function),
        num_workers=1,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    if isinstance(result, ValueError):
        raise result
    return result


def _on_workers_dataset(function: Callable[[Any], Any], samples: Any) -> Any:
    worker = get_worker_info()
    assert worker is not None
    try:
        return function(worker.dataset)
    except ValueError as error:
        # Raised here, its message would come after a traceback.
        return error


class ReorderedLoader:
    """Loads batches of any sample ids with the dataset, `collate_fn`, workers and class of the user's loader."""

    def __init__(self, loader: DataLoader) -> None:
        self._ids = _Ids()
        # Iterating draws the workers' seed. From torch's global generator, a resume would shift dropout's numbers.
        self._generator = torch.Generator() if loader.generator is None else None
        # A subclass's constructor is unknown, and DataLoader refuses to have its batch sampler set.
        self._loader = copy.copy(loader)
        vars(self._loader).update(
            batch_sampler=self._ids, generator=loader.generator or self._generator, in_order=True, _iterator=None
        )

    def load(self, ids: Callable[[], Iterator[list[int]]], entropy: Iterable[int]) -> Iterator[Any]:
        self._ids.source = ids
        if self._generator is not None:
            seeds = np.random.SeedSequence([torch.initial_seed(), *entropy])
            self._generator.manual_seed(int(seeds.generate_state(1)[0]))
        return iter(self._loader)

    def stop_workers(self) -> None:
        self._loader._iterator = None


class _Ids:
    """Persistent workers hold on to the first batch sampler, so it stays and its source changes."""

    source: Callable[[], Iterator[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.source()


class _Epoch(Iterator[Any]):
    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        def start() -> Iterator[Any]:
            yield from batches()

        # A generator starts at its first batch. A trainer may call `iter` before it has loaded the checkpoint.
        self._batches = start()

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> Any:
        """Lightning leaves a DataLoader's iterator out of a copy in the same way."""
        return type(None), ()


class StandIn:
    """What a trainer iterates in place of the user's loader. Attribute lookups go to that loader."""

    def __init__(self, original: DataLoader, length: int | None, batches: Callable[[], Iterator[Any]]) -> None:
        self.original, self._length, self._batches = original, length, batches

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The batches of a stream can't be counted.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self._batches)

    def __reduce__(self) -> Any:
        """A copy of the trainer, as a DataLoader's workers may be sent, has the user's loader."""
        return operator.getitem, ([self.original], 0)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)
