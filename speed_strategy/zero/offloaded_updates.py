"""Updates on the CPU, for optimizer state that is kept in host memory or in a file."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.adamw import AdamOptions, AdamTensors, adam_step
from speed_strategy.ops.grad_norm import sum_of_squares
from speed_strategy.zero.gradients import Edit
from speed_strategy.zero.known_optimizers import ADAM
from speed_strategy.zero.optimizer_state import State, is_segment
from speed_strategy.zero.placement import HOST, Held, Place, is_on, load, put, store
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.streaming import Job, spans, stream
from speed_strategy.zero.updates import Owned, elementwise_update


def held_sum_of_squares(tensors: list[Held], device: torch.device) -> Tensor:
    if all(is_on(tensor, device) for tensor in tensors):
        return sum_of_squares(tensors)  # type: ignore[arg-type]
    total = torch.zeros((), dtype=torch.float64, device=HOST)

    def add(values: Tensor) -> None:
        total.add_(sum_of_squares([values]))

    stream([Job([tensor[span]], [], add) for tensor in tensors for span in spans(tensor.numel())], device)
    return total.to(device)


def offloaded_fused_update(
    optimizer: Optimizer,
    owned: Mapping[Tensor, Owned[Held]],
    shards: dict[Slot, State],
    place: Place,
    device: torch.device,
) -> None:
    edits, jobs = _on_host(part.edit for part in owned.values()), []
    for group in optimizer.param_groups:
        for part in (owned[param] for param in group["params"] if param in owned):
            state = shards.get(part.slot)
            if not state:
                moments = {
                    name: place.zeros(part.weight.numel(), part.slot.dtype) for name in ("exp_avg", "exp_avg_sq")
                }
                state = shards[part.slot] = {"step": 0.0, **moments}
            steps = float(state["step"])
            state["step"] = torch.tensor(steps + 1, dtype=torch.float32, device=HOST)
            run = partial(_step_piece, ADAM[type(optimizer)](group), edits[part.edit], steps)
            written = [
                part.weight,
                state["exp_avg"],
                state["exp_avg_sq"],
                *([] if part.extra is None else [part.extra]),
            ]
            jobs += [
                Job([part.grad[span]], [held[span] for held in written], run) for span in spans(part.weight.numel())
            ]
    stream(jobs, device)


def _step_piece(options: AdamOptions, edit: Edit, steps: float, grad: Tensor, weight: Tensor, *state: Tensor) -> None:
    exp_avg, exp_avg_sq, *extra = state
    step = torch.tensor(steps, dtype=torch.float32, device=HOST)
    entry = AdamTensors(weight, grad, exp_avg, exp_avg_sq, step, *extra)
    adam_step([(options, [entry])], grad_scale=edit.scale, grad_limit=edit.limit)


def offloaded_elementwise_update(
    optimizer: Optimizer, owned: Mapping[Tensor, Owned[Held]], shards: dict[Slot, State], place: Place
) -> None:
    """The optimizer's own step, called once for each parameter."""
    edits = _on_host(part.edit for part in owned.values())
    for param, part in owned.items():
        kept = shards.setdefault(part.slot, {})
        loaded = {
            part.slot: {k: load(v, HOST) if is_segment(v) or isinstance(v, Tensor) else v for k, v in kept.items()}
        }
        weight = load(part.weight, HOST)
        on_host = Owned(part.slot, weight, None, load(part.grad, HOST), edits[part.edit])
        elementwise_update(optimizer, {param: on_host}, loaded)
        store(part.weight, weight)
        for name, value in loaded[part.slot].items():
            if is_segment(value) and is_segment(kept.get(name)):
                store(kept[name], value)
            else:
                kept[name] = put(place, value) if is_segment(value) else value


def _on_host(edits: Iterable[Edit]) -> dict[Edit, Edit]:
    return {edit: Edit(None if edit.scale is None else edit.scale.to(HOST), edit.limit) for edit in set(edits)}
