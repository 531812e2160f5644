"""Refuses a collate_fn that reorders its samples, as those of recurrent networks do. A batch can't show that."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from speed_strategy.data.batches import entries
from speed_strategy.data.fingerprint import hash_arrays, random_state_kept
from speed_strategy.data.loaders import call_in_worker

# A sort keeps the order of samples that are equally long, so several pairs are tried.
_TRIED = 16


def require_order_kept(loader: DataLoader) -> None:
    sorts = partial(_sorts, loader.collate_fn)
    if loader.collate_fn is not default_collate and (
        call_in_worker(loader, sorts) if loader.num_workers else sorts(loader.dataset)
    ):
        raise ValueError(
            "LossPruning tells the samples of a batch apart by their order, but the collate_fn sorts them or shuffles "
            "them, so each would get another's loss and weight. Remove that. pack_padded_sequence takes "
            "enforce_sorted=False."
        )


def _sorts(collate: Callable[[Any], Any], dataset: Any) -> bool:
    """Whether two samples that it tells apart make the same batch in either order."""

    def hashed(*samples: Any) -> str:
        with random_state_kept():
            batch = collate(copy.deepcopy(list(samples)))
        return hash_arrays(*(entry for _, entry in entries(batch) if isinstance(entry, Tensor) and entry.ndim))

    def reorders(a: Any, b: Any) -> bool:
        given, swapped, twice = hashed(a, b), hashed(b, a), hashed(a, a)
        # This moves the random state on, so that a shuffle has an even chance of undoing the swap.
        collate(copy.deepcopy([a, b]))
        return given != twice and given in (swapped, hashed(b, a))

    # A collate_fn that fails on a pair shows nothing, and one that always fails will do so in training.
    with random_state_kept(), suppress(Exception):
        samples = (dataset[index] for index in range(0, len(dataset), -(-len(dataset) // _TRIED)))
        return any(reorders(a, b) for a, b in pairwise(samples))
    return False
