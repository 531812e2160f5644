"""What an estimate is made for: a fit, and what is known of its batches without reading the user's data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speed_strategy._compat import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Steps:
    """Each step makes a batch on the CPU, runs `module` on it, and returns the loss or else the outputs.

    `batch` says in words what that batch is.
    """

    module: nn.Module
    batch: str
    training: Callable[[nn.Module], Any]
    validation: Callable[[nn.Module], Any] | None = None

    def attach(self) -> None:
        """Let stage="auto" find these in any model that contains the module."""
        vars(self.module)["_speed_steps"] = self


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A fit. The model may be on any device, the meta device too, and the machine needn't have `device`.

    Attributes:
        optimizers: None if the model is only evaluated.
        local_ranks: How many ranks each host has.
        steps: None if no batch is known.
        saves: Whether it writes checkpoints.
        in_files: Whether stage 3 gets the model with memory-mapped weights.
    """

    model: nn.Module
    optimizers: Sequence[Optimizer] | None
    device: torch.device
    world_size: int = 1
    local_ranks: int = 1
    autocast_dtype: torch.dtype | None = None
    accumulates: bool = False
    saves: bool = True
    in_files: bool = False
    steps: Steps | None = None


def steps_of(model: nn.Module) -> Steps | None:
    """The attached steps, or else a forward pass on the `example_input_array`, as Lightning's summary runs it."""
    for module in model.modules():
        if (steps := vars(module).get("_speed_steps")) is not None:
            return steps
    if (example := getattr(model, "example_input_array", None)) is None:
        return None
    shapes = [str(tuple(leaf.shape)) for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    return Steps(model, " ".join(["example_input_array", *shapes]), partial(_forward, example))


def _on_cpu(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _forward(example: Any, model: nn.Module) -> Any:
    example = tree_map_only(Tensor, _on_cpu, example)
    if isinstance(example, dict):
        return model(**example)
    return model(*example) if isinstance(example, list | tuple) else model(example)
