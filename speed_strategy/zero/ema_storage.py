"""Stores the EMA's copies of a model's tensors, sharded the way the engine shards its weights."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer, reconnected
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import HOST, Held, load, put
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, copy_of
from speed_strategy.zero.state_dict.sharded import Piece, ShardedStateDict, holds_first_replica


@dataclass
class Values:
    """With an `info`, `held` is this rank's segment, or None if it owns none. Without, it is the full tensor."""

    info: ParamInfo | None
    held: Held | None


def wide(dtype: torch.dtype) -> torch.dtype:
    """At least fp32, since an average in 16 bits would soon stop moving."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class EMAStorage:
    """Values by role and tensor name. Other ranks read them, so write them only when weights may be written."""

    def __init__(self, roles: tuple[str, ...]) -> None:
        self.values: dict[str, dict[str, Values]] = {role: {} for role in roles}
        # The partition that the values are sharded for, or this object while they are unsharded.
        self._sharded_for: weakref.ref | None = None
        self._ranks: ProcessGroups | None = None
        self._shard_server: ShardServer | None = None
        self._keys: dict[tuple[str, str], int] = {}

    def load(self, role: str, tensors: dict[str, Tensor]) -> None:
        """The tensors may stay in their files until `follow` is called."""
        self.values[role] = {name: Values(None, tensor) for name, tensor in tensors.items()}
        self._sharded_for = None

    def follow(self, engine: Engine | None, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        """Shard the values as `engine` now does, or unshard them if it is None. All ranks call this together."""
        layout = self if engine is None else engine.partition
        if self._sharded_for is not None and self._sharded_for() is layout:
            return
        infos = {param: info for param, (_, info) in infos_of(engine).items()}
        if engine is not None:
            self._connect(engine.ranks, engine.shard_server, model)
        with self.reachable(engine, model):
            resharded = {
                role: {
                    name: self._shard(role, name, tensors[name], infos.get(tensors[name]), engine)
                    for name in values
                    if name in tensors
                }
                for role, values in self.values.items()
            }
        if engine is not None:
            engine.shard_server.wait_for_readers()
        self.values, self._sharded_for = resharded, weakref.ref(layout)
        if engine is not None:
            engine.shard_server.publish()

    @contextmanager
    def reachable(self, engine: Engine | None, model: nn.Module) -> Iterator[None]:
        """Surround calls of `full`. After the engine has ended, all ranks must do so together."""
        is_sharded = any(each.info is not None for values in self.values.values() for each in values.values())
        if engine is not None or self._ranks is None or not is_sharded:
            yield
            return
        with reconnected(self._ranks) as (ranks, shard_server):
            self._connect(ranks, shard_server, model)
            yield

    def full(self, role: str, name: str) -> Tensor:
        """The full tensor, read from its owners without a collective."""
        values = self.values[role][name]
        if values.info is None:
            assert isinstance(values.held, Tensor)
            return values.held
        assert self._ranks is not None and self._shard_server is not None
        theirs = [self._shard_server.read(self._keys[role, name], rank) for rank in self._ranks.others]
        parts = sorted(filter(None, [self._offer(role, name), *theirs]), key=lambda part: part["start"])
        empty = torch.empty(0, dtype=wide(values.info.dtype), device=HOST)
        return values.info.unflatten(torch.cat([empty, *(load(part["held"], HOST) for part in parts)]))

    def to_save(self, role: str, name: str, shards: ShardedStateDict | None) -> Tensor:
        """Without `shards`, only the first rank gets the values of what is sharded."""
        values = self.values[role][name]
        if (info := values.info) is None:
            return self.full(role, name)
        assert self._ranks is not None
        if shards is None:
            return self.full(role, name) if self._ranks.is_first else info.on_meta(wide(info.dtype))
        label = f"{name} as {role}"
        if values.held is not None and info.segment is not None and holds_first_replica(self._ranks):
            shards.pieces[label] = Piece(info.segment.in_parameter.start, [values.held])
        return shards._stand_in(label, info.on_meta(wide(info.dtype)), partial(self.full, role, name))

    def _connect(self, ranks: ProcessGroups, shard_server: ShardServer, model: nn.Module) -> None:
        self._ranks, self._shard_server = ranks, shard_server
        pairs = [(role, name) for role in self.values for name, _ in model.named_parameters()]
        self._keys = {pair: shard_server.offer(partial(self._offer, *pair)) for pair in pairs}
        shard_server.publish()

    def _offer(self, role: str, name: str) -> dict[str, Any]:
        values = self.values[role][name]
        if values.info is None or values.info.segment is None:
            return {}
        return {"start": values.info.segment.in_parameter.start, "held": values.held}

    def _shard(self, role: str, name: str, like: Tensor, info: ParamInfo | None, engine: Engine | None) -> Values:
        if info is not None and info.segment is None:
            return Values(info, None)
        full, dtype = self.full(role, name), wide(like.dtype)
        if full.shape != like.shape and isinstance(like, nn.Parameter):
            raise ValueError(f"The EMA has {name} of shape {tuple(full.shape)}, but it now has {tuple(like.shape)}.")
        if info is None or info.segment is None or engine is None:
            return Values(None, copy_of(full).to(like.device, dtype))
        if isinstance(full, LazyTensor) and full.stride() == info.strides:
            segment = full.span(info.segment.in_parameter.start, info.segment.in_parameter.stop)
        else:
            segment = info.owned(full.full() if isinstance(full, LazyTensor) else full)
        return Values(info, put(engine.partition.placement.state, segment.to(dtype)))


def infos_of(engine: Engine | None) -> dict[Tensor, tuple[Bucket, ParamInfo]]:
    buckets = engine.partition.all_buckets if engine else []
    return {info.param: (bucket, info) for bucket in buckets for info in bucket.infos}
