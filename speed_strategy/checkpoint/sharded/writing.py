"""Writes a sharded folder through torch.distributed.checkpoint. Each rank writes its own shards.

A shard is a flat range of a tensor's elements, so it is first cut into the rectangular chunks that the format stores.

Each save has a subfolder of its own. The index, which names that subfolder, is replaced last and in one step.
"""

import dataclasses
import math
import os
import pickle
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from speed_strategy._compat import StorageInfo
from speed_strategy.checkpoint.errors import CheckpointError, not_written
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import KEY
from speed_strategy.checkpoint.replacing import Generation, new_token
from speed_strategy.checkpoint.sharded.skeleton import SaveLayout, TensorSpec, layout_of
from speed_strategy.checkpoint.torch_file import write_torch_file
from speed_strategy.zero.state_dict.lazy_tensor import BLOCK
from speed_strategy.zero.state_dict.sharded import Piece, ShardedStateDict

_SKELETON = "skeleton.pt"
_SINGLE_PROCESS = "torch.distributed is .* to save in a single process"


class Box(NamedTuple):
    """A rectangular chunk of a tensor, which holds the elements `start` to `stop` in memory order."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int
    stop: int


def boxes(shape: Sequence[int], strides: Sequence[int], start: int, stop: int, limit: int) -> Iterator[Box]:
    """Cut the range into few boxes of at most `limit` elements. The strides must be dense."""
    axes = sorted((axis for axis in range(len(shape)) if shape[axis] > 1), key=lambda axis: -strides[axis])
    while start < stop:
        offsets, sizes = [0] * len(shape), [1] * len(shape)
        for axis in axes:
            offsets[axis] = start // strides[axis] % shape[axis]
        room = min(stop - start, limit)
        # The outermost axis of which whole slices begin here and fit.
        for depth, axis in enumerate(axes):
            if start % strides[axis] == 0 and strides[axis] <= room:
                sizes[axis] = min(room // strides[axis], shape[axis] - offsets[axis])
                for inner in axes[depth + 1 :]:
                    sizes[inner] = shape[inner]
                break
        yield Box(tuple(offsets), tuple(sizes), start, start + math.prod(sizes))
        start += math.prod(sizes)


@dataclass
class Save:
    """One rank's part of a save. Only rank 0 has the layout."""

    target: Location
    token: str
    rank: int
    world: int
    pieces: dict[TensorSpec, Piece]
    layout: SaveLayout | None

    @classmethod
    def plan(
        cls,
        checkpoint: dict[str, Any],
        path: str | os.PathLike[str],
        shards: ShardedStateDict,
        rank: int,
        world: int,
        broadcast: Callable[[Any], Any],
    ) -> "Save":
        """All ranks call this together. As under DDP, only rank 0's checkpoint and path are used."""
        layout = layout_of(checkpoint, shards) if rank == 0 else None
        told = os.fspath(path), new_token(), layout.sharded if layout else {}
        url, token, sharded = broadcast(told) if world > 1 else told
        pieces = {sharded[label]: piece for label, piece in shards.pieces.items() if label in sharded}
        return cls(Location.of(url), token, rank, world, pieces | (layout.unsharded if layout else {}), layout)

    def write(self, group: Any = None) -> None:
        """All ranks call this together, and all raise if one fails."""
        generation = Generation(self.target, self.token)
        writer, planner = _Writer(self, generation), _Planner(self)
        try:
            with _without_single_process_warning():
                dcp.save({}, storage_writer=writer, planner=planner, process_group=group, no_dist=self.world == 1)
        except dcp.CheckpointException as failure:
            rank, (error, _) = min(failure.failures.items())
            if isinstance(error, CheckpointError | KeyboardInterrupt | SystemExit):
                raise error from None
            raise not_written(self.target, f"on rank {rank}, {error}") from error
        finally:
            if self.layout is not None:
                with suppress(OSError):
                    generation.discard()


@contextmanager
def _without_single_process_warning() -> Iterator[None]:
    # In a background save, `catch_warnings` would also undo the filters that the main thread has added meanwhile.
    warnings.filterwarnings("ignore", _SINGLE_PROCESS)
    try:
        yield
    finally:
        others = [entry for entry in warnings.filters if getattr(entry[1], "pattern", None) != _SINGLE_PROCESS]
        warnings.filters[:] = others  # type: ignore[index]


class _Planner(SavePlanner):
    def __init__(self, save: Save) -> None:
        self._save = save
        self._chunks: dict[MetadataIndex, tuple[TensorSpec, Box]] = {}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> SavePlan:
        items = []
        for spec, piece in self._save.pieces.items():
            for box in boxes(spec.shape, spec.strides, piece.start, piece.start + len(piece), BLOCK):
                chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
                index = MetadataIndex(spec.name, chunk.offsets)
                self._chunks[index] = spec, box
                data = TensorWriteData(chunk, TensorProperties(spec.dtype), spec.shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        layout = self._save.layout
        assert layout is not None
        chunks: dict[str, list[ChunkStorageMetadata]] = {spec.name: [] for spec in layout.specs.values()}
        for item in (item for plan in all_plans for item in plan.items):
            assert item.tensor_data is not None
            chunks[item.index.fqn].append(item.tensor_data.chunk)
        items: dict[str, Any] = {KEY: BytesStorageMetadata()}
        for name, spec in layout.specs.items():
            if sum(math.prod(chunk.sizes) for chunk in chunks[spec.name]) != spec.shape.numel():
                raise not_written(self._save.target, f"the ranks' shards don't make up {name}")
            items[name] = TensorStorageMetadata(TensorProperties(spec.dtype), spec.shape, chunks[spec.name])
        return all_plans, Metadata(items, planner_data=layout.paths)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        spec, box = self._chunks[write_item.index]
        return self._save.pieces[spec].read(box.start, box.stop).as_strided(box.sizes, spec.strides)


class _Writer(StorageWriter):
    """Lays files out as torch's `FileSystemWriter` does, so that torch's reader opens them."""

    def __init__(self, save: Save, generation: Generation) -> None:
        self._save, self._generation = save, generation

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        root = self._generation.prepare()
        within = posixpath.relpath(root.path, self._save.target.parent.path) if root.is_local else root.name
        return [dataclasses.replace(plan, storage_data=within) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # Each rank finds the target by its own working folder and mounts.
        results, root = [], self._save.target.parent / plan.storage_data
        if plan.items:
            name = f"{self._generation.name}/rank-{self._save.rank}.distcp"
            with (root / name).create() as sink:
                for item in plan.items:
                    start = sink.tell()
                    write_torch_file(planner.resolve_data(item), sink)
                    results.append(_result(item.index, name, start, sink.tell()))
        if self._save.layout is not None:
            with (root / (name := f"{self._generation.name}/{_SKELETON}")).create() as sink:
                results.append(_result(MetadataIndex(KEY), name, 0, sink.write(self._save.layout.skeleton)))
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._save.layout is not None
        places = {result.index: result.storage_data for theirs in results for result in theirs}
        for name, spec in self._save.layout.specs.items():
            for chunk in metadata.state_dict_metadata[name].chunks if name != spec.name else ():  # type: ignore[union-attr]
                places[MetadataIndex(name, chunk.offsets)] = places[MetadataIndex(spec.name, chunk.offsets)]
        index = pickle.dumps(dataclasses.replace(metadata, storage_data=places))
        self._generation.commit(index, _file_sizes(places.values()))


def _result(index: MetadataIndex, name: str, start: int, stop: int) -> WriteResult:
    return WriteResult(index, stop - start, StorageInfo(name, start, stop - start))


def _file_sizes(places: Iterable[StorageInfo]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for place in places:
        sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
    return sizes
