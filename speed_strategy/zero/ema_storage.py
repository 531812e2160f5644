"""Second values for a model's tensors, cut up as the engine cuts its weights."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.layout import Slot
from speed_strategy.zero.offload.placement import HOST, Held, load, put
from speed_strategy.zero.state_dict.lazy_tensor import Deferred, copy_of
from speed_strategy.zero.state_dict.sharded import Piece, Shares, holds_first_replica


@dataclass
class Values:
    """With a slot, this rank's segment, if it owns one. Without, the whole tensor."""

    slot: Slot | None
    held: Held | None


def wide(dtype: torch.dtype) -> torch.dtype:
    """An average in 16 bits would soon stop moving."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class Kept:
    """Values by a role and a tensor's name. Other ranks read them, so write only where the weights may be written."""

    def __init__(self, roles: tuple[str, ...]) -> None:
        self.values: dict[str, dict[str, Values]] = {role: {} for role in roles}
        # The partition that the values are cut for, or this object while they are whole.
        self._cut_for: weakref.ref | None = None
        self._ranks: Ranks | None = None
        self._peers: Peers | None = None
        self._keys: dict[tuple[str, str], int] = {}

    def load(self, role: str, tensors: dict[str, Tensor]) -> None:
        """They may stay in their files until `follow`."""
        self.values[role] = {name: Values(None, tensor) for name, tensor in tensors.items()}
        self._cut_for = None

    def follow(self, engine: Engine | None, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        """Cut the values up as this engine does now, or make them whole. All ranks call this together."""
        layout = self if engine is None else engine.partition
        if self._cut_for is not None and self._cut_for() is layout:
            return
        slots = {param: slot for param, (_, slot) in slots_of(engine).items()}
        if engine is not None:
            self._connect(engine.ranks, engine.peers, model)
        with self.reachable(engine, model):
            cut = {
                role: {
                    name: self._cut(role, name, tensors[name], slots.get(tensors[name]), engine)
                    for name in values
                    if name in tensors
                }
                for role, values in self.values.items()
            }
        if engine is not None:
            engine.peers.wait_for_readers()
        self.values, self._cut_for = cut, weakref.ref(layout)
        if engine is not None:
            engine.peers.publish()

    @contextmanager
    def reachable(self, engine: Engine | None, model: nn.Module) -> Iterator[None]:
        """Surround calls of `whole`. After the engine has ended, all ranks must do so together."""
        is_cut = any(each.slot is not None for values in self.values.values() for each in values.values())
        if engine is not None or self._ranks is None or not is_cut:
            yield
            return
        ranks = Ranks(HOST, self._ranks.world, self._ranks.timeout, self._ranks.size)
        self._connect(ranks, peers := Peers(ranks), model)
        yield
        peers.wait_for_readers()
        peers.close()
        ranks.close()

    def whole(self, role: str, name: str) -> Tensor:
        """No collective is involved."""
        values = self.values[role][name]
        if values.slot is None:
            assert isinstance(values.held, Tensor)
            return values.held
        assert self._ranks is not None and self._peers is not None
        theirs = [self._peers.read(self._keys[role, name], rank) for rank in self._ranks.others]
        parts = sorted(filter(None, [self._offer(role, name), *theirs]), key=lambda part: part["start"])
        empty = torch.empty(0, dtype=wide(values.slot.dtype), device=HOST)
        return values.slot.unflatten(torch.cat([empty, *(load(part["held"], HOST) for part in parts)]))

    def to_save(self, role: str, name: str, shares: Shares | None) -> Tensor:
        """Without `shares`, only the first rank gets the values of what is sharded."""
        values = self.values[role][name]
        if (slot := values.slot) is None:
            return self.whole(role, name)
        assert self._ranks is not None
        if shares is None:
            return self.whole(role, name) if self._ranks.is_first else slot.on_meta(wide(slot.dtype))
        label = f"{name} as {role}"
        if values.held is not None and slot.segment is not None and holds_first_replica(self._ranks):
            shares.pieces[label] = Piece(slot.segment.in_parameter.start, [values.held])
        return shares._stand_in(label, slot.on_meta(wide(slot.dtype)), partial(self.whole, role, name))

    def _connect(self, ranks: Ranks, peers: Peers, model: nn.Module) -> None:
        self._ranks, self._peers = ranks, peers
        pairs = [(role, name) for role in self.values for name, _ in model.named_parameters()]
        self._keys = {pair: peers.offer(partial(self._offer, *pair)) for pair in pairs}
        peers.publish()

    def _offer(self, role: str, name: str) -> dict[str, Any]:
        values = self.values[role][name]
        if values.slot is None or values.slot.segment is None:
            return {}
        return {"start": values.slot.segment.in_parameter.start, "held": values.held}

    def _cut(self, role: str, name: str, like: Tensor, slot: Slot | None, engine: Engine | None) -> Values:
        if slot is not None and slot.segment is None:
            return Values(slot, None)
        whole, dtype = self.whole(role, name), wide(like.dtype)
        if whole.shape != like.shape and isinstance(like, nn.Parameter):
            raise ValueError(f"The EMA has {name} of shape {tuple(whole.shape)}, but it now has {tuple(like.shape)}.")
        if slot is None or slot.segment is None or engine is None:
            return Values(None, copy_of(whole).to(like.device, dtype))
        if isinstance(whole, Deferred) and whole.stride() == slot.strides:
            segment = whole.span(slot.segment.in_parameter.start, slot.segment.in_parameter.stop)
        else:
            segment = slot.owned(whole.whole() if isinstance(whole, Deferred) else whole)
        return Values(slot, put(engine.partition.placement.state, segment.to(dtype)))


def slots_of(engine: Engine | None) -> dict[Tensor, tuple[Bucket, Slot]]:
    buckets = engine.partition.all_buckets if engine else []
    return {slot.param: (bucket, slot) for bucket in buckets for slot in bucket.slots}
