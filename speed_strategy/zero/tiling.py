"""Implements the option `tile_mlps`: a module takes its tokens a tile at a time, and repeats each tile in backward.

The tiles are checkpoints within the one autograd graph, so a weight's accumulator still runs once in a pass.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.nn.modules import module as module_globals
from torch.utils.checkpoint import checkpoint

from speed_strategy._compat import current_graph_task_id
from speed_strategy._logging import notice
from speed_strategy.config import SpeedConfig
from speed_strategy.ops.core.library import is_transformed
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.repeating import ModuleState
from speed_strategy.zero.tokenwise import NotTokenwise, confirm, input_width, likeness
from speed_strategy.zero.units import find_units

# For tile_mlps=True. A GPU's matrix products need rows to run at their full rate. More tiles would cost the host time
# and memory for nothing, since attention then takes more memory than a tile.
_LEAST_TOKENS, _MOST_TILES = 4096, 16
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# The width and the number of dimensions of an input.
_Form = tuple[int, int]


class Tiling:
    """Runs one module, which a probe has confirmed for inputs of these `forms`."""

    def __init__(self, module: nn.Module, option: bool | int, forms: set[_Form]) -> None:
        self.module, self._forms, self._grows = module, forms, option is True
        self.tokens = _LEAST_TOKENS if self._grows else option
        self._probed = _settings(module)

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        input = next(iter((*args, *kwargs.values())), None)
        if not isinstance(input, Tensor) or input.is_nested or input.shape[:-1].numel() <= self.tokens:
            return call(*args, **kwargs)
        if (obstacle := self._obstacle(input, len(args) == 1 and not kwargs)) is not None:
            message = f"tile_mlps: {type(self.module).__name__} takes all its tokens at once, because {obstacle}."
            notice(message, once=message)
            return call(*args, **kwargs)
        rows = input.reshape(*[1] * (input.ndim - 2), -1, input.shape[-1])
        tiles = rows.split(self.tokens * (-(-rows.shape[-2] // (_MOST_TILES * self.tokens)) if self._grows else 1), -2)
        outputs = self._checkpointed(call, tiles) if torch.is_grad_enabled() else [*map(call, tiles)]
        return torch.cat(outputs, -2).view(*input.shape[:-1], -1)

    def _obstacle(self, input: Tensor, is_alone: bool) -> str | None:
        if not is_alone or type(input) is not Tensor or (input.shape[-1], input.ndim) not in self._forms:
            return "its arguments aren't like those of the probe"
        if _settings(self.module) != self._probed:
            return "its layers or their settings have changed since the probe"
        if any(vars(each)[kind] for each in self.module.modules() for kind in _HOOKS):
            return "a hook on it or on one of its layers would see the tiles"
        if any(getattr(module_globals, f"_global{kind}") for kind in _HOOKS):
            return "a hook on all modules would see the tiles"
        return "a tracer or torch.func is watching" if is_transformed() else None

    def _checkpointed(self, call: Callable[..., Any], tiles: Sequence[Tensor]) -> list[Tensor]:
        # A checkpoint around the block ends its repeat at the last tensor that was saved. With all tiles saved first,
        # it doesn't run an MLP that ends the block, which then costs no more products than without tiles.
        anchor = torch.empty(0, device=tiles[0].device, requires_grad=True)
        saved, state = [_Save.apply(anchor, tile) for tile in tiles], ModuleState(self.module)

        def run(first: list[Tensor], kept: Any, _: Tensor) -> Tensor:
            if first:
                return call(first.pop())
            (tile,) = kept.grad_fn.saved_tensors
            with state.restored():
                return call(tile)

        # checkpoint learns from `anchor` which device's random state to keep. These hooks hide that from outer ones.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach), _without_autocast_cache():
            runs = (partial(run, [tile], kept) for tile, kept in zip(tiles, saved, strict=True))
            outputs = [checkpoint(each, anchor, use_reentrant=False) for each in runs]
        if any(param.requires_grad and param.dtype.itemsize < 4 for param in self.module.parameters()):
            _sum_in_fp32(outputs, tiles[0].grad_fn)
        # The graph's small blocks split the tiles' freed ones, so that malloc's heap would grow with every layer.
        if anchor.is_cpu:
            buffer_pool.trim()
        return outputs


def _settings(module: nn.Module) -> list[tuple[nn.Module, dict[str, Any]]]:
    """A number may choose another path than the probe took, as a rate of stochastic depth does once it leaves zero."""
    return [
        (each, {k: v for k, v in vars(each).items() if isinstance(v, int | float) and k[0] != "_" and k != "training"})
        for each in module.modules()
    ]


class _Save(torch.autograd.Function):
    """Only saves a tensor, through whatever hooks are in force."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return torch.empty_like(anchor)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """If the tiles shared one 16-bit copy of a weight, autograd would sum their gradients in 16 bits."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _sum_in_fp32(outputs: Sequence[Tensor], start: Node | None) -> None:
    """Autograd would sum a 16-bit parameter's gradients in 16 bits, with an error that grows with the tiles' number."""
    edges: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    nodes, seen = [output.grad_fn for output in outputs if output.grad_fn is not None], {start, None}
    for node in nodes:
        for index, (following, _) in enumerate(node.next_functions):
            if (leaf := getattr(following, "variable", None)) is not None and leaf.dtype.itemsize < 4:
                edges[following].append((node, index))  # type: ignore[index]
            elif following not in seen:
                seen.add(following)
                nodes.append(following)  # type: ignore[arg-type]
    for sources in edges.values():
        total = _Sum(len(sources))
        for node, index in sources:
            node.register_hook(partial(total.add, index))


class _Sum:
    """Takes one parameter's gradient from each of so many nodes, and has the last of them pass on the sum."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._passes: dict[int, tuple[Tensor, int]] = {}
        self._is_differentiated = False

    def add(self, index: int, grads: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
        # A pass through a gradient's own graph may reach only some of the nodes.
        self._is_differentiated |= torch.is_grad_enabled()
        if (grad := grads[index]) is None or self._is_differentiated:
            return None
        total, count = self._passes.pop(task := current_graph_task_id(), (None, 0))
        total = grad.float() if total is None else total.add_(grad)
        if not (is_last := count + 1 == self._count):
            self._passes[task] = total, count + 1
        return *grads[:index], total.to(grad.dtype) if is_last else None, *grads[index + 1 :]


def find_tilings(model: nn.Module, config: SpeedConfig) -> list[Tiling]:
    """The outermost modules in the units that have several linear layers and treat each token alone.

    Those are MLPs, and also single layers with LoRA, whose dropout and casts save several copies of their input.
    """
    if not config.tile_mlps:
        return []
    verdicts: dict[Hashable, set[_Form]] = {}
    refusals: dict[str, str] = {}
    tilings, modules = [], list(dict.fromkeys(find_units(model, config.units)))
    for module in modules:
        widths = [width for each in module.modules() if (width := input_width(each)) is not None]
        if len(widths) < 2:
            continue
        if (key := likeness(module)) not in verdicts:
            verdicts[key] = _confirmed_forms(module, widths, refusals) if _takes_one_argument(module) else set()
        if verdicts[key]:
            tilings.append(Tiling(module, config.tile_mlps, verdicts[key]))
        else:
            modules += [child for child in module.children() if child not in modules]
    if not tilings:
        reasons = "".join(f" {name} is none, since {why}." for name, why in refusals.items())
        raise ValueError(
            "tile_mlps found no MLP in the model's repeated blocks: a module with several linear layers, which takes "
            f"one tensor and treats each token alone.{reasons} Remove tile_mlps, or name the blocks in `units`."
        )
    return tilings


def _takes_one_argument(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters) <= 1


def _confirmed_forms(module: nn.Module, widths: list[int], refusals: dict[str, str]) -> set[_Form]:
    forms = set()
    for width in dict.fromkeys(widths):
        for ndim in (3, 2):
            try:
                confirm(module, width, ndim)
                forms.add((width, ndim))
            except NotTokenwise as refusal:
                # Most widths are simply the wrong one.
                if refusal.__cause__ is None or type(module).__name__ not in refusals:
                    refusals[type(module).__name__] = str(refusal)
        if forms:
            break
    return forms
