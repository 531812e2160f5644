"""Writes sharded checkpoints in a background thread, from copies of the shards."""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError, not_written
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.sharded.skeleton import TensorSpec
from speed_strategy.checkpoint.sharded.writing import Save
from speed_strategy.zero.comm.groups import new_group
from speed_strategy.zero.offload.placement import HOST, Held, load_into
from speed_strategy.zero.state_dict.sharded import Piece

# ModelCheckpoint saves twice in a step for `save_last`.
_SAVES_AT_ONCE = 2
_ALIGNMENT = 64

_log = logging.getLogger("speed_strategy")


@dataclass
class _Job:
    target: Location
    done: Future[None]


class Background:
    """Runs saves in order. All ranks must create it together, and submit the same saves."""

    def __init__(self, world: int, timeout: timedelta) -> None:
        # Collectives from two threads can't share a group.
        self._group = new_group([[*range(world)]], timeout, "gloo") if world > 1 else None
        self._thread = ThreadPoolExecutor(1, "speed-strategy-save")
        self._jobs: list[_Job] = []
        self._saves, self._step = 0, -1
        self._failed = False
        # Kept between saves: touching new memory takes longer than copying to it.
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=HOST) for _ in range(_SAVES_AT_ONCE)]

    def write(self, save: Save, step: int) -> None:
        if step != self._step or self._saves == _SAVES_AT_ONCE:
            self.finish()
        save = dataclasses.replace(save, pieces=self._copy(save))
        self._saves, self._step = self._saves + 1, step
        self._jobs.append(_Job(save.target, self._thread.submit(self._write, save)))

    def afterwards(self, target: Location, action: Callable[[], None]) -> None:
        """Do something to `target` if the saves so far succeed, such as removing an older checkpoint."""
        self._jobs.append(_Job(target, self._thread.submit(lambda: None if self._failed else action())))

    def wait_for(self, target: Location) -> None:
        wait([job.done for job in self._jobs if job.target == target])

    def finish(self) -> None:
        """Wait for all jobs, and raise the first error."""
        wait([job.done for job in self._jobs])
        jobs, self._jobs, self._saves, self._failed = self._jobs, [], 0, False
        for job in jobs:
            job.done.result()

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self._thread.shutdown()
            if self._group is not None:
                dist.destroy_process_group(self._group)
                self._group = None

    def _write(self, save: Save) -> None:
        try:
            save.write(self._group)
        except BaseException as error:
            self._failed = True
            explained = error if isinstance(error, CheckpointError) else not_written(save.target, error)
            if save.rank == 0:
                _log.error("speed: %s The run stops at its next save.", explained)
            if explained is error:
                raise
            raise explained from error

    def _copy(self, save: Save) -> dict[TensorSpec, Piece]:
        used = 0

        def room(held: Held) -> int:
            return -(-held.numel() * held.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

        def copy(held: Held) -> Tensor:
            nonlocal used
            out = buffer[used : used + room(held)].view(held.dtype)[: held.numel()]
            used += room(held)
            load_into(out, held)
            return out

        size = sum(room(part) for piece in save.pieces.values() for part in piece.parts)
        with torch.inference_mode(False), torch.no_grad():
            if self._buffers[self._saves].numel() < size:
                self._buffers[self._saves] = torch.empty(size, dtype=torch.uint8, device=HOST)
            buffer = self._buffers[self._saves]
            return {spec: Piece(piece.start, [*map(copy, piece.parts)]) for spec, piece in save.pieces.items()}
