"""Gets a model ready to be partitioned: with values for its meta tensors, on its device, and the same on every rank."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._logging import notice
from speed_strategy._transformers_compat import initializes_itself, mark_uninitialized
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.layout import can_leave_its_storage
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.mmap_weights import MmapWeights, is_mapped
from speed_strategy.zero.offload.placement import HOST, offloads
from speed_strategy.zero.params.frozen import FrozenSplits
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.partition import require_same
from speed_strategy.zero.plan import frozen_to_split, ignored_names, looked_up, shardable

# In elements. Smaller tensors are broadcast together.
_SENT_ALONE = 2**16
# Stage 3 and NVMe offload are for models that may not fit in memory. With more parameters than this, the optimizers'
# state is left sharded after the fit.
_SMALL_MODEL = 2**22


def meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: t for name, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta}


def allocate(tensor: Tensor, keep: Callable[[Tensor], Tensor] = lambda values: values) -> None:
    """Give a meta tensor uninitialised memory on the host. It stays the same object, so ties hold."""
    values = keep(torch.empty_like(tensor, device=HOST))
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


@torch.no_grad()
def initialise(model: nn.Module, keep: Callable[[Tensor], Tensor]) -> None:
    """Run the model's own initialisation on its meta tensors, and on no others."""
    missing = meta_tensors(model)
    for tensor in missing.values():
        allocate(tensor, lambda values: keep(values).fill_(torch.nan if values.is_floating_point() else 0))
    notice(
        f"{len(missing)} tensors on the meta device get their modules' default initialisation. What the model's "
        "constructor did to them is not repeated."
    )
    wanted = set(missing.values())
    places: list[Any] = [
        (own, name, t) for m in model.modules() for own in (m._parameters, m._buffers) for name, t in own.items()
    ]
    versions = {tensor: tensor._version for tensor in wanted}
    try:
        # Initialisers write to all of a module's tensors, so those that have values are hidden behind meta ones.
        for own, name, tensor in places:
            if tensor is not None and tensor not in wanted:
                placeholder = torch.empty_like(tensor, device="meta")
                own[name] = nn.Parameter(placeholder, False) if isinstance(tensor, nn.Parameter) else placeholder
        for module, initialiser in _initialisers(model):
            if not wanted.isdisjoint((*module.parameters(), *module.buffers())):
                initialiser()
        # PEFT starts one matrix of each pair at zero, in place of its layer's own initialisation.
        for layer in (m for m in model.modules() if hasattr(m, "reset_lora_parameters")):
            for adapter in {*layer.lora_A, *layer.lora_embedding_A}:  # type: ignore[misc]
                layer.reset_lora_parameters(adapter, True)  # type: ignore[operator]
    finally:
        for own, name, tensor in places:
            if tensor not in wanted:
                own[name] = tensor
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor in wanted and tensor.numel() and _is_unset(tensor, versions[tensor]):
            raise ValueError(
                f"{name} is on the meta device, and nothing gives it values. Give its module a reset_parameters() "
                "that does, load it with speed_strategy.load_safetensors, or build the model in configure_model."
            )


def _is_unset(tensor: Tensor, version: int) -> bool:
    return bool(tensor.max().isnan()) if tensor.is_floating_point() else tensor._version == version


def _initialisers(module: Any) -> Iterator[tuple[nn.Module, Callable[[], Any]]]:
    """Children come first, as when a model is constructed."""
    if initializes_itself(module):
        mark_uninitialized(module)
        yield module, module.initialize_weights
        return
    for child in module.children():
        yield from _initialisers(child)
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(getattr(module, name, None)):
            yield module, getattr(module, name)
            return


def shards_weights(config: SpeedConfig, device: torch.device, world_size: int) -> bool:
    """Whether weights are sharded. With one rank in a shard group and no offload, stage 3 is the same as stage 2.

    Until stage="auto" has chosen, this says whether it may choose to shard them.
    """
    several = (config.shard_size or world_size) > 1
    elsewhere = False not in (config.offload_optimizer, config.offload_parameters) and offloads(config, device)
    return config.stage in (3, "auto") and (several or elsewhere)


def ends_sharded(model: nn.Module, config: SpeedConfig, sharded_weights: bool) -> bool:
    """Whether a fit ends by dropping its gradients and leaving the optimizers' state sharded."""
    frugal = sharded_weights or config.state_in_file
    return frugal and sum(param.numel() for param in model.parameters()) > _SMALL_MODEL


def give_values(model: nn.Module, mmap_weights: MmapWeights | None, initialises: bool) -> None:
    """Move a model's meta tensors to the host. A rank that `initialises` none must be sent them."""
    keep = mmap_weights.spill_if_large if mmap_weights else lambda values: values
    # The ranks' random streams stay alike.
    with torch.random.fork_rng(devices=[]), mmap_weights.building() if mmap_weights else nullcontext():
        if initialises and meta_tensors(model):
            initialise(model, keep)
    for tensor in meta_tensors(model).values():
        allocate(tensor)


def require_shapes(model: nn.Module) -> None:
    ignored = ignored_names(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) and name not in ignored:
            raise ValueError(f"{name} has no shape yet. Run one forward pass before fit(), as DDP also needs.")


def start(
    model: nn.Module,
    config: SpeedConfig,
    ranks: ProcessGroups,
    move: Callable[[], object],
    broadcast: bool,
    frozen: FrozenSplits | None = None,
) -> bool:
    """Initialise the model, `move` it to its device, and synchronise it. Sharded and `frozen` weights go there later.

    Returns whether the sharded ones are in files, as they are if no rank may have the memory for them. Only the first
    rank's values count then, and it sends them as they are sharded.
    """
    ignored = ignored_names(model)
    require_shapes(model)
    sharded = shards_weights(config, ranks.device, ranks.world)
    give_values(model, MmapWeights(config) if sharded else None, ranks.is_first)
    # A parameter of another class stays unsharded, and its own `to` may do more than move it, as bitsandbytes' does.
    large = [param for param in shardable(model, config) if type(param) is nn.Parameter] if sharded else []
    spared = set(large)
    to_split = frozen_to_split(model, config, spared) if frozen is not None and frozen.dtype is not None else {}
    # A module's own `to` may look at a weight, as it can under DDP.
    empty = {param: nn.Parameter(param.new_empty(0), requires_grad=False) for param in to_split.values()}
    with substituted(model, dict.fromkeys(large) | empty):
        move()

    named = [(n, t) for n, t in (*model.named_parameters(), *model.named_buffers()) if n not in ignored]
    require_same(ranks, [f"has {name} of shape {tuple(t.shape)} and {t.dtype}" for name, t in named])
    (in_files,) = ranks.host_max([any(map(is_mapped, large))])
    if broadcast:
        _broadcast([tensor for _, tensor in named if not (in_files and tensor in spared)], ranks)
    if frozen is not None:
        frozen.start(to_split, looked_up(model))
    return bool(in_files)


def choose_sharded(
    model: nn.Module, config: SpeedConfig, ranks: ProcessGroups, synchronised: bool
) -> set[nn.Parameter]:
    """The weights to shard. One that user code has aliased or hooked on any rank stays unsharded, on the device."""
    large = shardable(model, config)
    watched = ranks.host_max([not can_leave_its_storage(param) for param in large]) if large else []
    if any(watched):
        notice(
            f"{sum(watched)} of {len(large)} large weights stay unsharded on every rank, since they are of a class of "
            "their own, as bitsandbytes' are, or other code has hooked them or refers to their memory, as a "
            "state_dict() that is kept does.",
            once="watched",
        )
    for param in (param for param, anywhere in zip(large, watched, strict=True) if anywhere):
        if param.device != ranks.device:
            param.data = param.data.to(ranks.device)
        if not synchronised:
            ranks.broadcast([param])
    return {param for param, anywhere in zip(large, watched, strict=True) if not anywhere}


def _broadcast(tensors: list[Tensor], ranks: ProcessGroups) -> None:
    """Broadcast copies: gloo's thread holds on to what it sent for a moment, which would look like a user's alias."""
    if ranks.world == 1:
        return
    small = [tensor.detach() for tensor in tensors if tensor.numel() < _SENT_ALONE]
    copies = [tensor.to(ranks.device, copy=True) for tensor in small]
    ranks.broadcast(copies)
    for tensor, values in () if ranks.is_first else zip(small, copies, strict=True):
        if not torch.equal(tensor, values.to(tensor.device)):  # An expanded buffer can't be written to.
            tensor.data.copy_(values)
    for tensor in (tensor.data for tensor in tensors if tensor.numel() >= _SENT_ALONE):
        values = buffer_pool.empty(tensor.numel(), tensor.dtype, ranks.device).view(tensor.shape).copy_(tensor)
        ranks.broadcast([values])
        if not ranks.is_first:
            tensor.copy_(values)
