"""An exponential moving average of a model, of which each rank keeps its own shard."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import foreach_lerp_
from speed_strategy.ops.optim.master_weights import join_master
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer, reconnected
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.pipeline import Chunk, spans, stream
from speed_strategy.zero.offload.placement import HOST, Held, load, put
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, copy_of
from speed_strategy.zero.state_dict.load import read_owned, rewriting
from speed_strategy.zero.state_dict.sharded import Piece, ShardedStateDict, holds_first_replica, weight_piece

AVERAGE, TRAINING = "average", "training"


@dataclass
class _Values:
    """With an `info`, `held` is this rank's segment, or None if it owns none. Without, it is the full tensor."""

    info: ParamInfo | None
    held: Held | None


def _wide(dtype: torch.dtype) -> torch.dtype:
    """At least fp32, since an average in 16 bits would soon stop moving."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class _EMAStorage:
    """Values by role and tensor name. Other ranks read them, so write them only when weights may be written."""

    def __init__(self) -> None:
        self.values: dict[str, dict[str, _Values]] = {AVERAGE: {}, TRAINING: {}}
        # The partition that the values are sharded for, or this object while they are unsharded.
        self._sharded_for: weakref.ref | None = None
        self._ranks: ProcessGroups | None = None
        self._shard_server: ShardServer | None = None
        self._keys: dict[tuple[str, str], int] = {}

    def load(self, role: str, tensors: dict[str, Tensor]) -> None:
        """The tensors may stay in their files until `follow` is called."""
        self.values[role] = {name: _Values(None, tensor) for name, tensor in tensors.items()}
        self._sharded_for = None

    def follow(self, engine: Engine | None, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        """Shard the values as `engine` now does, or unshard them if it is None. All ranks call this together."""
        layout = self if engine is None else engine.partition
        if self._sharded_for is not None and self._sharded_for() is layout:
            return
        infos = {param: info for param, (_, info) in _infos_of(engine).items()}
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
        empty = torch.empty(0, dtype=_wide(values.info.dtype), device=HOST)
        return values.info.unflatten(torch.cat([empty, *(load(part["held"], HOST) for part in parts)]))

    def to_save(self, role: str, name: str, shards: ShardedStateDict | None) -> Tensor:
        """Without `shards`, only the first rank gets the values of what is sharded."""
        values = self.values[role][name]
        if (info := values.info) is None:
            return self.full(role, name)
        assert self._ranks is not None
        if shards is None:
            return self.full(role, name) if self._ranks.is_first else info.on_meta(_wide(info.dtype))
        label = f"{name} as {role}"
        if values.held is not None and info.segment is not None and holds_first_replica(self._ranks):
            shards.pieces[label] = Piece(info.segment.in_parameter.start, [values.held])
        return shards.stand_in(label, info.on_meta(_wide(info.dtype)), partial(self.full, role, name))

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

    def _shard(self, role: str, name: str, like: Tensor, info: ParamInfo | None, engine: Engine | None) -> _Values:
        if info is not None and info.segment is None:
            return _Values(info, None)
        full, dtype = self.full(role, name), _wide(like.dtype)
        if full.shape != like.shape and isinstance(like, nn.Parameter):
            raise ValueError(f"The EMA has {name} of shape {tuple(full.shape)}, but it now has {tuple(like.shape)}.")
        if info is None or engine is None:
            return _Values(None, copy_of(full).to(like.device, dtype))
        return _Values(info, put(engine.partition.placement.state, read_owned(info, full).to(dtype)))


def _infos_of(engine: Engine | None) -> dict[Tensor, tuple[Bucket, ParamInfo]]:
    buckets = engine.partition.all_buckets if engine else []
    return {info.param: (bucket, info) for bucket in buckets for info in bucket.infos}


class Average:
    """The model holds the tensors of one role, and this those of the other. Without an engine they are unsharded.

    A weight that has never been trained is its own average. All ranks call the methods together, unless one says not.
    """

    def __init__(self, model: nn.Module, use_buffers: bool, current_engine: Callable[[], Engine | None]) -> None:
        """An average may outlive an engine, or have none, so it asks for the `current_engine` at each call."""
        self.model = model
        self._current_engine = current_engine
        self.count = 0
        self.in_model = TRAINING
        self._use_buffers = use_buffers
        self._storage = _EMAStorage()

    def __reduce__(self) -> Any:
        """A copy of whatever refers to this has none."""
        return type(None), ()

    @property
    def names(self) -> list[str]:
        return list(self._storage.values[AVERAGE if self.in_model == TRAINING else TRAINING])

    @torch.inference_mode(False)
    @torch.no_grad()
    def admit(self, also: Iterable[str] = ()) -> None:
        """Start the averages of tensors that are new or newly trained, before a step. One rank may call this alone."""
        engine, averages, wanted = self._current_engine(), self._storage.values[AVERAGE], set(also)
        new = {
            name: tensor
            for name, tensor in self._tensors().items()
            if name not in averages
            if name in wanted or not isinstance(tensor, nn.Parameter) or tensor.requires_grad or tensor.grad is not None
        }
        infos = _infos_of(engine) if new else {}
        averages.update({name: _copy(tensor, infos.get(tensor), engine) for name, tensor in new.items()})

    @torch.inference_mode(False)
    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Call this after a step. The first call copies the model."""
        self.put_in_model(TRAINING)
        engine = self._current_engine()
        tensors = self._follow(engine)
        infos, chunks, pairs = _infos_of(engine), [], []
        for name, values in self._storage.values[AVERAGE].items():
            if (tensor := tensors.get(name)) is None or (held := values.held) is None:
                continue
            if not isinstance(tensor, nn.Parameter):
                values.held = _blend_buffer(load(held, tensor.device), tensor, decay)
                continue
            parts = [tensor.detach()] if values.info is None else _parts(*infos[tensor])
            if engine is not None and values.info is not None and engine.partition.placement.offloads_state:
                blend = partial(_blend, decay)
                chunks += [Chunk([part[span] for part in parts], [held[span]], blend) for span in spans(held.numel())]
            elif len(parts) > 1 or parts[0].dtype != held.dtype:
                _blend(decay, *parts, held)
            else:
                pairs.append((held, parts[0]))
        if pairs:
            foreach_lerp_(*map(list, zip(*pairs, strict=True)), 1 - decay)  # type: ignore[call-overload]
        if engine is not None and chunks:
            stream(chunks, engine.ranks.device)
        self.admit()
        self.count += 1
        if engine is not None:
            engine.shard_server.publish()

    @torch.inference_mode(False)
    @torch.no_grad()
    def put_in_model(self, role: str) -> None:
        """The weights stay split and sharded, and come back bit for bit."""
        if role == self.in_model or not self.count:
            return
        engine = self._current_engine()
        with nullcontext() if engine is None else rewriting(engine) as write:
            tensors, infos = self._follow(engine), _infos_of(engine)
            coming, leaving = self._storage.values[role], self._storage.values[self.in_model]
            for name in list(coming):
                values = coming[name]
                if (tensor := tensors.get(name)) is None:
                    continue
                if name not in leaving:
                    leaving[name] = _copy(tensor, infos.get(tensor), engine)
                if write is not None and engine is not None and values.info is not None:
                    write(*infos[tensor], None if values.held is None else load(values.held, engine.ranks.device))
                elif isinstance(values.held, Tensor) and values.held.shape == tensor.shape:
                    tensor.data.copy_(values.held)
                # A 16-bit tensor has only a rounded copy of its average.
                if role == TRAINING or _wide(tensor.dtype) == tensor.dtype:
                    del coming[name]
        torch.clear_autocast_cache()
        self.in_model = role

    # Checkpoints

    @contextmanager
    def showing(self, role: str, shards: ShardedStateDict | None) -> Iterator[None]:
        """The model's `state_dict()` has this role's tensors. The first rank may do this alone, without `shards`."""
        tensors = self._tensors()
        shown = {tensors[n]: self._storage.to_save(role, n, shards) for n in self._storage.values[role] if n in tensors}
        shown |= {tensor: _as_parameter(value) for tensor, value in shown.items() if isinstance(tensor, nn.Parameter)}
        with substituted(self.model, shown):
            yield

    def state_dict(self) -> dict[str, Any]:
        """All that the model doesn't hold. Only the first rank gets the values."""
        if (engine := self._current_engine()) is not None:
            self.follow()
        with self._storage.reachable(engine, self.model):
            kept = {
                r: {n: self._storage.to_save(r, n, None) for n in names} for r, names in self._storage.values.items()
            }
        return {"count": self.count, "in_model": self.in_model, **kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """One rank may call this alone. Nothing is read until `follow`."""
        self.count, self.in_model = state["count"], state["in_model"]
        for role in self._storage.values:
            self._storage.load(role, state[role])

    @torch.inference_mode(False)
    @torch.no_grad()
    def follow(self) -> None:
        """Shard what is stored as the engine now shards the weights."""
        self._follow(self._current_engine())

    def _follow(self, engine: Engine | None) -> dict[str, Tensor]:
        self._storage.follow(engine, self.model, tensors := self._tensors())
        return tensors

    def _tensors(self) -> dict[str, Tensor]:
        """A buffer that no checkpoint holds is a constant or a cache."""
        tensors: dict[str, Tensor] = dict(self.model.named_parameters())
        for name, buffer in self.model.named_buffers() if self._use_buffers else ():
            owner, _, own_name = name.rpartition(".")
            if own_name not in self.model.get_submodule(owner)._non_persistent_buffers_set:
                tensors[name] = buffer
        return tensors


def _parts(bucket: Bucket, info: ParamInfo) -> list[Held]:
    piece = weight_piece(bucket, info)
    assert piece is not None
    return piece.parts


def _copy(tensor: Tensor, place: tuple[Bucket, ParamInfo] | None, engine: Engine | None) -> _Values:
    if place is None or engine is None:
        return _Values(None, tensor.detach().to(_wide(tensor.dtype), copy=True))
    if (info := place[1]).segment is None:
        return _Values(info, None)
    exact = _exact(*(load(part, engine.ranks.device) for part in _parts(*place)))
    return _Values(info, put(engine.partition.placement.state, exact))


def _exact(*parts: Tensor) -> Tensor:
    return join_master(*parts) if len(parts) > 1 else parts[0].to(_wide(parts[0].dtype))


def _blend(decay: float, *tensors: Any) -> None:
    *parts, average = tensors
    average.lerp_(_exact(*parts), 1 - decay)


def _blend_buffer(average: Tensor, buffer: Tensor, decay: float) -> Tensor:
    """Counters are copied. Constants stay exact, infinite ones too."""
    current = buffer.detach().to(_wide(buffer.dtype), copy=True)
    if not buffer.is_floating_point() or buffer.is_sparse or average.shape != buffer.shape:
        return current
    return torch.where(average == current, current, decay * average + (1 - decay) * current)


def _as_parameter(tensor: Tensor) -> Tensor:
    return tensor.as_parameter(False) if isinstance(tensor, LazyTensor) else nn.Parameter(tensor, requires_grad=False)
