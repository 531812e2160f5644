"""Under `sequence_parallel`, the ranks of a group take the same batches, and Composer takes each rank's for its own."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from composer.core import State
from composer.utils import dist
from torch.utils.data import DataLoader, DistributedSampler

from speed_strategy.overrides import overriding

_COUNTS = ("sample", "sample_in_epoch", "token", "token_in_epoch", "token_in_iteration")


def group_size(state: State) -> int:
    """How many ranks take each batch."""
    return state.runtime.config.sequence_parallel if hasattr(state, "runtime") else 1


@contextmanager
def dividing_by_group(state: State, evaluates: bool) -> Iterator[None]:
    """Have the current loader's `DistributedSampler`, as from `dist.get_sampler`, divide the data among the groups."""
    loader, size = state.dataloader, group_size(state)
    if size == 1 or not isinstance(loader, DataLoader) or not isinstance(loader.sampler, DistributedSampler):
        yield
        return
    sampler: Any = loader.sampler
    with ExitStack() as changes:
        if sampler.num_replicas == dist.get_world_size():
            is_whole, groups = state.dataloader_len == len(loader), sampler.num_replicas // size
            count = (math.floor if sampler.drop_last else math.ceil)(len(sampler.dataset) / groups)
            place = {"num_replicas": groups, "rank": sampler.rank // size}
            changes.enter_context(overriding(sampler, **place, num_samples=count, total_size=count * groups))
            if is_whole:
                state.dataloader_len = -1
        if evaluates and loader.batch_sampler is not None:
            # From this one Composer works out on which ranks the last sample is padding. The batches have their own.
            counted = copy.copy(sampler)
            counted.dataset, counted.total_size = range(len(sampler.dataset) * size), sampler.total_size * size
            changes.enter_context(overriding(loader, sampler=counted))
        yield


def count_batch_once(state: State) -> None:
    """Composer has just added up the samples and tokens of all ranks."""
    now, before, size = state.timestamp, state.previous_timestamp, group_size(state)
    added = {unit: int(getattr(now, unit)) - int(getattr(before, unit)) for unit in ("sample", "token")}
    extra = {name: (count := added[name.partition("_")[0]]) - count // size for name in _COUNTS}
    state.timestamp = now.copy(**{name: int(getattr(now, name)) - count for name, count in extra.items()})
