"""Runs the optimizer's own step on the CPU, for state that is kept in host memory or in a file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy.ops.optim.grad_norm import sum_of_squares
from speed_strategy.zero.grads.lazy_grad import PendingScale
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.pipeline import Chunk, spans, stream
from speed_strategy.zero.offload.placement import HOST, Held, Place, load, put, store
from speed_strategy.zero.optim.native_step import Owned, elementwise_update, on_host
from speed_strategy.zero.optim.state_layout import State, is_segment


def held_sum_of_squares(tensors: list[Held], device: torch.device) -> Tensor:
    if {getattr(tensor, "device", None) for tensor in tensors} == {device}:
        return sum_of_squares(tensors)  # type: ignore[arg-type]
    total = torch.zeros((), dtype=torch.float64, device=HOST)

    def add(values: Tensor) -> None:
        total.add_(sum_of_squares([values]))

    stream([Chunk([tensor[span]], [], add) for tensor in tensors for span in spans(tensor.numel())], device)
    return total.to(device)


def offloaded_elementwise_update(
    optimizer: Optimizer, owned: Mapping[Tensor, Owned[Held]], shards: dict[ParamInfo, State], place: Place
) -> None:
    """The optimizer's own step, called once for each parameter."""
    host_scales = on_host(part.pending for part in owned.values())
    with _options_for_the_cpu(optimizer):
        for param, part in owned.items():
            _update_one(optimizer, param, part, host_scales[part.pending], shards.setdefault(part.info, {}), place)


def _update_one(
    optimizer: Optimizer, param: Tensor, part: Owned[Held], pending: PendingScale, kept: State, place: Place
) -> None:
    loaded = {part.info: {k: load(v, HOST) if is_segment(v) or isinstance(v, Tensor) else v for k, v in kept.items()}}
    weight = load(part.weight, HOST)
    elementwise_update(optimizer, {param: Owned(part.info, weight, None, load(part.grad, HOST), pending)}, loaded)
    store(part.weight, weight)
    for name, value in loaded[part.info].items():
        if is_segment(value) and is_segment(kept.get(name)):
            store(kept[name], value)
        else:
            kept[name] = put(place, value) if is_segment(value) else value


@contextmanager
def _options_for_the_cpu(optimizer: Optimizer) -> Iterator[None]:
    """torch refuses `capturable` on the CPU, and without it a tensor as `lr` or `betas`. `fused` and `foreach` work."""
    users = [{name: group[name] for name in group if name != "params"} for group in optimizer.param_groups]
    try:
        for group, options in zip(optimizer.param_groups, users, strict=True):
            group.update(tree_map_only(Tensor, lambda value: value.item() if value.numel() == 1 else value, options))
            if "capturable" in options:
                group["capturable"] = False
        yield
    finally:
        for group, options in zip(optimizer.param_groups, users, strict=True):
            group.update(options)
