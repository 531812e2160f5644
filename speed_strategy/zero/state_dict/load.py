"""Loads weights between two steps. Each rank writes only its own shard, so they stay split and sharded."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.ops.core.stand_ins import lose, vacate
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import HOST, store_master
from speed_strategy.zero.params.frozen import FrozenSplit
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor

# Takes this rank's elements of a weight, or None where it owns none.
Write = Callable[[Bucket, ParamInfo, Tensor | None], None]


@contextmanager
def rewriting(engine: Engine) -> Iterator[Write]:
    """Yield a function that writes this rank's part of a weight. Entering may partition the model again.

    All ranks enter this together, and write the same parameters in the same order.
    """
    written: dict[Bucket, dict[ParamInfo, None]] = defaultdict(dict)

    def write(bucket: Bucket, info: ParamInfo, values: Tensor | None) -> None:
        written[bucket][info] = None
        if values is not None:
            store_master(*bucket.weights.owned(info), values.to(info.dtype))

    with engine.shard_server.lock, torch.inference_mode(False), torch.no_grad():
        # Planning needs autograd's accumulators, and validation runs without.
        with torch.enable_grad():
            engine.catch_up()
        partition = engine.partition
        partition.before_writing()
        yield write
        engine.ranks.schedule.meet()
        for bucket, infos in written.items():
            bucket.weights.distribute_update(list(infos)).wait()
        engine.shard_server.publish()
        for weights in partition.sharded_weights:
            weights.after_step()
        torch.clear_autocast_cache()


def read_owned(info: ParamInfo, values: Tensor) -> Tensor:
    """As `info.owned`, but of a lazy tensor it reads only those elements, if the strides allow."""
    assert info.segment is not None
    if isinstance(values, LazyTensor) and values.stride() == info.strides:
        return values.span(info.segment.in_parameter.start, info.segment.in_parameter.stop)
    return info.owned(values.full() if isinstance(values, LazyTensor) else values)


def load_state_dict(engine: Engine, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
    """`module.load_state_dict`, reading only this rank's part of split and sharded weights. It takes all ranks."""
    present, sinks, failure = set(module.parameters()), {}, None
    with rewriting(engine) as write:
        for bucket in engine.partition.all_buckets:
            in_shards = bucket.weights.split_here or isinstance(bucket.weights, ShardedWeights)
            for info in (info for info in bucket.infos if in_shards and info.param in present):
                write(bucket, info, None)
                sinks[info.param] = _Sink(info, partial(write, bucket, info))
        for weight in (weight for weight in engine.partition.frozen.split_now() if weight.info.param in present):
            sinks[weight.info.param] = _Sink(weight.info, partial(_write_frozen, weight))
        try:
            with substituted(module, sinks):
                module.load_state_dict(state_dict, strict=strict)
        except Exception as error:  # The other ranks may have no error, and then wait for this one's shards.
            failure = error
    if failure is not None:
        raise failure


def _write_frozen(weight: FrozenSplit, values: Tensor | None) -> None:
    assert values is not None
    weight.write(weight.info.unflatten(values))


class _Sink(nn.Parameter):
    """Stands in for a weight, and passes on this rank's part of what is copied to it."""

    _info: ParamInfo
    _write: Callable[[Tensor | None], None]

    def __new__(cls, info: ParamInfo, write: Callable[[Tensor | None], None]) -> "_Sink":
        sink = Tensor._make_subclass(cls, torch.empty(0, dtype=info.dtype, device=HOST))
        vacate(sink, info.shape, info.strides, info.on_meta, dtype=info.dtype, device=HOST)
        lose(sink, f"{info.name} is being loaded shard by shard, so it can only be copied to. Use it after the load.")
        vars(sink).update(_info=info, _write=write)
        return sink

    def copy_(self, values: Tensor, non_blocking: bool = False) -> "_Sink":  # type: ignore[override]
        self._write(None if self._info.segment is None else read_owned(self._info, values))
        return self
