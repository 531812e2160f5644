"""Decides how each optimizer is stepped, which weights are split, and which parameters form each bucket.

A split weight is an fp32 weight that is stored as a 16-bit half, for compute, and a sharded master remainder. A
`Portion` is the memory that a plan takes on each rank.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.ops.core.autocast import is_linear_layer
from speed_strategy.ops.experts.stacks import UNFUSED, find_stacks
from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES
from speed_strategy.zero.layout import can_leave_its_storage
from speed_strategy.zero.optim.registry import TENSORWISE, has_kernel, is_known, state_bytes
from speed_strategy.zero.params.split_parameter import SplitParameter
from speed_strategy.zero.units import number_parameters

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The default `bucket_size`. Each bucket costs a GPU's host two collectives, so there its 16-bit gradients take about as
# many bytes as one of DDP's buckets.
_BUCKET_ON_CPU, _BUCKET_ON_GPU = 2**21, 2**23
# A bucket ends inside a unit once it is this many times `bucket_size`, or by default the CPU's on any device.
_LARGEST_BUCKET = 32


class Mode(Enum):
    FUSED = "fused kernel, sharded"
    ELEMENTWISE = "its own step, sharded"
    TENSORWISE = "its own step, sharded by whole tensors"
    REPLICATED = "its own step, replicated"


@dataclass
class BucketPlan:
    optimizer: Optimizer | None  # None: the user keeps full gradients, as under DDP.
    split: bool
    sharded: bool
    trained: bool
    params: dict[str, Parameter] = field(default_factory=dict)
    size: int = 0
    # Sharded buckets with the same number are gathered together.
    unit: int = 0


@dataclass
class Plan:
    modes: dict[Optimizer, Mode]
    reasons: dict[Optimizer, str]
    buckets: list[BucketPlan]
    sparse: dict[str, Parameter]
    frozen: list[Parameter]
    # A compiled graph is cut between weights with different numbers, so that each group is gathered and reduced alone.
    sections: dict[Parameter, int]


def ignored_names(model: nn.Module) -> set[str]:
    """What the user has told DDP to leave alone."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def parameters_of(optimizer: Optimizer) -> list[Parameter]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def shardable(model: nn.Module, config: SpeedConfig) -> list[Parameter]:
    """The parameters that stage 3 shards, unless other code turns out to be watching their memory."""
    ignored = ignored_names(model)
    # cuDNN reads a recurrent layer's weights by address, and TorchScript bypasses the guard.
    kinds = nn.RNNBase | torch.jit.ScriptModule
    special = (m for m in model.modules() if isinstance(m, kinds) or _has_sparse_gradients(m))
    left_out = {param for module in special for param in module.parameters()}
    return [
        param
        for name, param in model.named_parameters()
        if name not in ignored and param not in left_out and not nn.parameter.is_lazy(param)
        if param.numel() >= config.min_sharded_size and not param.is_complex() and _is_plain(param)
    ]


def frozen_to_split(model: nn.Module, config: SpeedConfig, sharded: Collection[Parameter]) -> dict[str, Parameter]:
    """The frozen weights that autocast would cast or that are `looked_up`, unless they are sharded."""
    ignored, castable = ignored_names(model), _castable(model, config, embeddings=True).difference(sharded)
    return {
        name: param
        for name, param in model.named_parameters()
        if param in castable and name not in ignored and not param.requires_grad and param.grad is None
        if param.dtype == torch.float32 and _is_plain(param) and param.numel()
    }


def looked_up(model: nn.Module) -> set[Parameter]:
    return {module._parameters.get("weight") for module in model.modules() if type(module) is nn.Embedding}  # type: ignore[misc]


def make_plan(
    model: nn.Module,
    optimizers: Sequence[Optimizer] | None,
    config: SpeedConfig,
    device: torch.device,
    split: bool,
    sharded: set[Parameter],
    on_gpu: bool,
) -> Plan:
    """`optimizers` is None for a model that is only evaluated. An estimate's `device` is the meta device."""
    size = config.bucket_size or (_BUCKET_ON_GPU if on_gpu else _BUCKET_ON_CPU)
    largest = _LARGEST_BUCKET * (config.bucket_size or _BUCKET_ON_CPU)
    ignored = ignored_names(model)
    named = {name: param for name, param in model.named_parameters() if name not in ignored}
    # A frozen parameter that still has a gradient goes on being stepped.
    live = {n: p for n, p in named.items() if optimizers is not None and (p.requires_grad or p.grad is not None)}
    optimizers = optimizers or []
    sparse_weights = {m.weight for m in model.modules() if _has_sparse_gradients(m)}
    sparse = {name: param for name, param in live.items() if param in sparse_weights}

    obstacles = _obstacles(named, sparse, optimizers, device, sharded)
    reasons = {o: why for o in optimizers if (why := _why_replicated(o, set(named.values()), obstacles, config))}
    modes = {o: Mode.REPLICATED if o in reasons else sharded_mode(o, config) for o in optimizers}
    owner = {param: o for o in optimizers if o not in reasons for param in parameters_of(o)}
    castable = _castable(model, config, embeddings=config.param_dtype == "bf16") if split else set()
    units = number_parameters(model, config.units)
    gathers = _merge_small_units({param: units[param] for param in named.values() if param in sharded}, config, size)

    buckets: list[BucketPlan] = []
    filling: dict[tuple, BucketPlan] = {}
    for name, param in named.items():
        if name in sparse or (name not in live and param not in sharded):
            continue
        trained = name in live
        optimizer = owner.get(param) if trained else None
        splits = (
            (not trained or (optimizer is not None and modes[optimizer] in (Mode.FUSED, Mode.TENSORWISE)))
            and param in castable
            and param.dtype == torch.float32
            and can_leave_its_storage(param)
        )
        kind = (optimizer, splits, trained, param.dtype, gathers.get(param))
        bucket, unit = filling.get(kind), gathers.get(param, units[param])
        if bucket is None or bucket.size >= (largest if bucket.unit == unit else size):
            bucket = filling[kind] = BucketPlan(optimizer, splits, param in sharded, trained)
            buckets.append(bucket)
        bucket.params[name] = param
        bucket.size += param.numel()
        bucket.unit = unit
    frozen = [param for name, param in named.items() if name not in live]
    sections = gathers or _merge_small_units(
        {param: units[param] for param in live.values() if param.numel() >= config.min_sharded_size}, config, size
    )
    return Plan(modes, reasons, buckets, sparse, frozen, sections)


def _merge_small_units(units: dict[Parameter, int], config: SpeedConfig, bucket_size: int) -> dict[Parameter, int]:
    """Number the units from zero. Adjacent ones that fit in one bucket get one number, unless the user named them."""
    sizes: Counter[int] = Counter()
    for param, unit in units.items():
        sizes[unit] += param.numel()
    numbers, number, filled = {}, -1, math.inf
    for unit, size in sizes.items():
        if config.units or filled + size > bucket_size:
            number, filled = number + 1, 0
        numbers[unit], filled = number, filled + size
    return {param: numbers[unit] for param, unit in units.items()}


def _has_sparse_gradients(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


def sharded_mode(optimizer: Optimizer, config: SpeedConfig) -> Mode:
    if type(optimizer) in TENSORWISE or (config.tensorwise_optimizer and not is_known(optimizer)):
        return Mode.TENSORWISE
    return Mode.FUSED if has_kernel(optimizer) else Mode.ELEMENTWISE


def _why_replicated(
    optimizer: Optimizer, known: set[Parameter], obstacles: dict[Parameter, str], config: SpeedConfig
) -> str | None:
    if not (is_known(optimizer) or config.elementwise_optimizer or config.tensorwise_optimizer):
        return (
            "it may need full tensors or global statistics. If it updates each element on its own, pass "
            "elementwise_optimizer=True, or if each tensor on its own, tensorwise_optimizer=True"
        )
    step = vars(optimizer).get("step")
    if step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step:
        return "its step method has been replaced"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    for param in parameters_of(optimizer):
        if param not in known:
            return "it has a parameter that is not the model's, or that DDP is told to ignore"
        if param in obstacles:
            return obstacles[param]
    return None


def _obstacles(
    named: dict[str, Parameter],
    sparse: dict[str, Parameter],
    optimizers: Sequence[Optimizer],
    device: torch.device,
    sharded: set[Parameter],
) -> dict[Parameter, str]:
    """The parameters that can't be updated one segment at a time, and why."""
    found = {param: f"{name} has sparse gradients" for name, param in sparse.items()}
    names = {param: name for name, param in named.items()}
    seen = set()
    for param in (param for optimizer in optimizers for param in parameters_of(optimizer) if param in names):
        if param in seen:
            found[param] = f"{names[param]} is optimised twice"
        elif param.is_complex() or (param.device != device and param not in sharded) or not _is_plain(param):
            found[param] = f"{names[param]} is not a plain real tensor on {device}"
        seen.add(param)
    for first, second in sharing_memory(named):
        found[named[first]] = found[named[second]] = f"{first} and {second} share memory"
    return found


def sharing_memory(named: dict[str, Parameter]) -> list[tuple[str, str]]:
    ordinary = {name: param for name, param in named.items() if not isinstance(param, SplitParameter)}
    stored = {name: p for name, p in ordinary.items() if _is_plain(p) and p.numel() and not p.is_meta}
    extents = sorted((*_extent(param), name) for name, param in stored.items())
    return [(first, second) for (_, stop, first), (start, _, second) in pairwise(extents) if start < stop]


def _is_plain(param: Parameter) -> bool:
    return isinstance(param, SplitParameter) or (param.layout == torch.strided and type(param.data) is torch.Tensor)


def _extent(param: Parameter) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
    return param.data_ptr(), param.data_ptr() + (last + 1) * param.element_size()


def _castable(model: nn.Module, config: SpeedConfig, embeddings: bool) -> set[Parameter]:
    """The weights that are used only by layers that autocast is known to cast them for, or by fused experts."""
    castable: set[Parameter] = set()
    other: set[Parameter] = set()
    for module in model.modules():
        kind = type(module)
        casts = is_linear_layer(module) or kind in _CONVOLUTIONS or (embeddings and kind is nn.Embedding)
        stacks = find_stacks(module) if config.fuse and module not in UNFUSED else None
        names = stacks.names[:2] if stacks else ("weight",) if casts else ()
        for name, param in module.named_parameters(recurse=False):
            (castable if name in names else other).add(param)
    return castable - other


class Portion(NamedTuple):
    """Bytes on one rank. `state` and `shards` mean what they do in `Placement`, which may offload them."""

    # The bytes of full weights and moments that DDP would hold on each rank, and that this plan doesn't.
    spared: int
    state: int
    shards: int

    def offloaded(self, state: bool, shards: bool) -> int:
        return self.state * state + self.shards * shards


def portion(
    buckets: Iterable[tuple[BucketPlan, torch.dtype | None]], moments: Mapping[Tensor, int], group: int, reduces: bool
) -> Portion:
    """Each bucket comes with the dtype that its weights are split to, if they are."""
    spared = state = shards = 0
    for bucket, half in buckets:
        width = next(iter(bucket.params.values())).element_size()
        weights = bucket.size * (width if half is None else half.itemsize)
        spared += bucket.size * width - weights * (not bucket.sharded)
        # A frozen weight's remainder is kept off the device.
        state += 0 if half is None or not bucket.trained else bucket.size * REMAINDER_DTYPES[half].itemsize
        shards += weights * bucket.sharded + bucket.size * max(width, 4) * (bucket.trained and reduces)
        if bucket.optimizer is not None:
            own = sum(moments.get(param, 0) for param in bucket.params.values())
            spared, state = spared + own, state + own
    return Portion(spared, state // group, shards // group)


def planned_portion(plan: Plan, half: torch.dtype | None, group: int, reduces: bool) -> Portion:
    """An optimizer whose state isn't known is taken to have two moments."""
    moments: dict[Tensor, int] = {}
    for optimizer in plan.modes:
        known = state_bytes(optimizer)
        moments |= {p: 2 * p.numel() * p.element_size() for p in parameters_of(optimizer)} if known is None else known
    return portion(((bucket, half if bucket.split else None) for bucket in plan.buckets), moments, group, reduces)
