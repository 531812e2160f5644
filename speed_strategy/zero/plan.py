"""Decides how each optimizer is stepped, which weights are split, and which parameters travel together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise

import torch
from torch import nn, optim
from torch.nn import Parameter
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.casts import is_linear_layer
from speed_strategy.zero.weights import can_leave_its_storage

_ADAM = (optim.Adam, optim.AdamW, FusedAdamW)
_ELEMENTWISE = (
    *_ADAM, optim.SGD, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam,
    optim.RMSprop, optim.Rprop,
)  # fmt: skip
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# A bucket is cut inside a unit once it is this many times `bucket_size`.
_LARGEST_BUCKET = 32


class Mode(Enum):
    FUSED = "fused kernel, sharded"
    ELEMENTWISE = "its own step, sharded"
    REPLICATED = "its own step, replicated"


@dataclass
class BucketPlan:
    optimizer: Optimizer | None  # None: the user keeps whole gradients, as under DDP.
    split: bool
    params: dict[str, Parameter] = field(default_factory=dict)
    size: int = 0
    unit: int = 0


@dataclass
class Plan:
    modes: dict[Optimizer, Mode]
    reasons: dict[Optimizer, str]
    buckets: list[BucketPlan]
    sparse: dict[str, Parameter]
    frozen: list[Parameter]


def ignored_names(model: nn.Module) -> set[str]:
    """What the user has told DDP to leave alone."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def parameters_of(optimizer: Optimizer) -> list[Parameter]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def make_plan(
    model: nn.Module, optimizers: Sequence[Optimizer], config: SpeedConfig, device: torch.device, split: bool
) -> Plan:
    ignored = ignored_names(model)
    named = {name: param for name, param in model.named_parameters() if name not in ignored}
    # A frozen parameter that still has a gradient goes on being stepped.
    live = {name: param for name, param in named.items() if param.requires_grad or param.grad is not None}
    sparse_weights = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
    sparse = {name: param for name, param in live.items() if param in sparse_weights}

    obstacles = _obstacles(named, sparse, optimizers, device)
    reasons = {o: why for o in optimizers if (why := _why_replicated(o, set(named.values()), obstacles, config))}
    modes = {o: Mode.REPLICATED if o in reasons else sharded_mode(o) for o in optimizers}
    owner = {param: o for o in optimizers if o not in reasons for param in parameters_of(o)}
    # torch.compile can't trace the guard on a split weight.
    split = split and not any(map(_is_compiled, model.modules()))
    castable = _castable(model, embeddings=config.param_dtype == "bf16") if split else set()
    units = _units(model)

    buckets: list[BucketPlan] = []
    filling: dict[tuple, BucketPlan] = {}
    for name, param in live.items():
        if name in sparse:
            continue
        optimizer = owner.get(param)
        splits = (
            optimizer is not None
            and modes[optimizer] is Mode.FUSED
            and param in castable
            and param.dtype == torch.float32
            and can_leave_its_storage(param)
        )
        kind = (optimizer, splits, param.dtype)
        bucket = filling.get(kind)
        if bucket is None or bucket.size >= config.bucket_size * (
            _LARGEST_BUCKET if bucket.unit == units[param] else 1
        ):
            bucket = filling[kind] = BucketPlan(optimizer, splits)
            buckets.append(bucket)
        bucket.params[name] = param
        bucket.size += param.numel()
        bucket.unit = units[param]
    return Plan(modes, reasons, buckets, sparse, [param for name, param in named.items() if name not in live])


def sharded_mode(optimizer: Optimizer) -> Mode:
    if type(optimizer) not in _ADAM:
        return Mode.ELEMENTWISE
    # FusedAdamW keeps masters for 16-bit parameters, which its own step knows how to handle.
    dtypes = (torch.float32,) if isinstance(optimizer, FusedAdamW) else (torch.float32, torch.bfloat16, torch.float16)
    fits = all(param.dtype in dtypes for param in parameters_of(optimizer) if param.is_floating_point())
    for group in optimizer.param_groups:
        on_device = any(
            isinstance(value, torch.Tensor) and not value.is_cpu for value in (group["lr"], *group["betas"])
        )
        fits = fits and not group.get("amsgrad") and not on_device
    return Mode.FUSED if fits else Mode.ELEMENTWISE


def _why_replicated(
    optimizer: Optimizer, known: set[Parameter], obstacles: dict[Parameter, str], config: SpeedConfig
) -> str | None:
    if type(optimizer) not in _ELEMENTWISE and not config.elementwise_optimizer:
        return (
            "it may need whole tensors or global statistics. If it updates each element on its own, pass "
            "SpeedStrategy(elementwise_optimizer=True)"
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
    named: dict[str, Parameter], sparse: dict[str, Parameter], optimizers: Sequence[Optimizer], device: torch.device
) -> dict[Parameter, str]:
    """The parameters that can't be updated one segment at a time, and why."""
    found = {param: f"{name} has sparse gradients" for name, param in sparse.items()}
    names = {param: name for name, param in named.items()}
    seen = set()
    for param in (param for optimizer in optimizers for param in parameters_of(optimizer) if param in names):
        if param in seen:
            found[param] = f"{names[param]} is optimised twice"
        elif param.is_complex() or param.device != device or not _is_plain(param):
            found[param] = f"{names[param]} is not a plain real tensor on {device}"
        seen.add(param)
    extents = sorted((*_extent(param), name) for name, param in named.items() if _is_plain(param) and param.numel())
    for (_, stop, first), (start, _, second) in pairwise(extents):
        if start < stop:
            found[named[first]] = found[named[second]] = f"{first} and {second} share memory"
    return found


def _is_plain(param: Parameter) -> bool:
    return param.layout == torch.strided and type(param.data) is torch.Tensor


def _extent(param: Parameter) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
    return param.data_ptr(), param.data_ptr() + (last + 1) * param.element_size()


def _castable(model: nn.Module, embeddings: bool) -> set[Parameter]:
    """The weights that only layers known to cast them refer to."""
    castable: set[Parameter] = set()
    other: set[Parameter] = set()
    for module in model.modules():
        kind = type(module)
        casts = is_linear_layer(module) or kind in _CONVOLUTIONS or (embeddings and kind is nn.Embedding)
        for name, param in module.named_parameters(recurse=False):
            (castable if casts and name == "weight" else other).add(param)
    return castable - other


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _units(model: nn.Module) -> dict[Parameter, int]:
    """Number each parameter by its repeated block, and by the stretch between blocks if it is in none."""
    units: dict[Parameter, int] = {}
    for number, params in enumerate(_walk(model)):
        for param in params:
            units.setdefault(param, number)
    return units


def _walk(module: nn.Module) -> Iterator[Iterator[Parameter]]:
    yield module.parameters(recurse=False)
    children = list(module.children())
    repeated = isinstance(module, nn.ModuleList | nn.Sequential) and len({type(c) for c in children}) < len(children)
    for child in children:
        if repeated:
            yield child.parameters()
        else:
            yield from _walk(child)
