"""Modules with the stacked weights of gated experts. They take tokens, and the router's choices and weights."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.fusion.patch import Fusion, forward_is_replaced, is_plain, own_forward, unobserved
from speed_strategy.fusion.probe import NotFusable, agree, call_on_copy, normal, observe
from speed_strategy.ops.activation_kernel import GELU, GELU_TANH, SILU
from speed_strategy.ops.core.autocast import autocast_dtype, operand
from speed_strategy.ops.core.library import needs_reference
from speed_strategy.ops.experts.block import Form, reference, run_experts
from speed_strategy.ops.experts.gate import Gate
from speed_strategy.ops.experts.stacks import UNFUSED, Stacks, find_stacks

# The sizes of a probe's experts, and how many tokens it has.
_WIDTH, _INNER, _TOKENS = 8, 12, 6
_NO_SETTINGS = ("training", "forward")


def experts_fusion(module: nn.Module) -> Fusion | None:
    if (stacks := find_stacks(module)) is None:
        return None
    UNFUSED.add(module)
    form = _confirm(module, stacks)
    UNFUSED.discard(module)
    signature, settings = inspect.signature(type(module).forward), _settings(module)

    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = args if not kwargs else signature.bind(module, *args, **kwargs).args[1:]
        if len(given) != 3 or len(args) + len(kwargs) != 3 or not _suit(*given):
            return own_forward(module, *args, **kwargs)
        if _settings(module) != settings or not unobserved(*_activations(module)):
            return own_forward(module, *args, **kwargs)
        # As attributes, since peft's adapters for them are parametrizations.
        parameters = [getattr(module, name) for name in stacks.names]
        with DisableTorchFunctionSubclass():
            alike = autocast_dtype(given[0].device) is not None or len({each.dtype for each in parameters}) == 1
            suits = alike and not needs_reference(given[0], *parameters)
        if not suits:
            return own_forward(module, *args, **kwargs)
        return run_experts(given[0], given[1], given[2], [*map(operand, parameters)], form)

    return Fusion("experts", run)


def _activations(module: nn.Module) -> list[nn.Module]:
    children = (child for name, child in module._modules.items() if child is not None and name != "parametrizations")
    return [each for child in children for each in child.modules()]


def _settings(module: nn.Module) -> list[Any]:
    """What the probe's result depends on. A layer with quantised weights has them as attributes during a call."""
    parts = [module, *_activations(module)]
    items = (item for part in parts for item in vars(part).items() if item[0][0] != "_" and item[0] not in _NO_SETTINGS)
    return [*parts, *(item for item in items if not isinstance(item[1], Tensor))]


def _suit(input: Any, chosen: Any, scales: Any) -> bool:
    if not (is_plain(input) and is_plain(scales) and type(chosen) is Tensor and chosen.dtype == torch.int64):
        return False
    return input.ndim == chosen.ndim == 2 and scales.shape == chosen.shape and len(input) == len(chosen) > 0


def _confirm(module: nn.Module, stacks: Stacks) -> Form:
    """The form that gives the module's results and gradients, on a copy with small experts."""
    if any(next(child.parameters(), None) is not None for child in _activations(module)):
        raise NotFusable("its experts have other layers besides their two stacked weights")
    held = (value for part in (module, *_activations(module)) for value in (*vars(part).values(), *part.buffers()))
    if any(isinstance(value, Tensor) for value in held):
        raise NotFusable("its experts have buffers or other tensors")
    if forward_is_replaced(module) or not unobserved(*_activations(module)):
        raise NotFusable("other code has replaced its forward, or hooked its activation")
    experts = stacks.experts
    sides = [(2 * _INNER, _WIDTH), (_WIDTH, _INNER)]
    shapes: list[tuple[int, ...]] = [(experts, *(each[::-1] if stacks.transposed else each)) for each in sides]
    shapes += [(experts, outputs) for outputs, _ in sides if len(stacks.names) > 2]
    # The tokens' sizes vary, so that a limit is reached wherever it is.
    sizes = torch.tensor([0.3, 0.5, 1, 4, 30, 1000])[:, None]
    inputs = [normal(_TOKENS, _WIDTH) * sizes, normal(_TOKENS, 2, seed=1)]
    inputs += [normal(*shape, seed=2 + index) for index, shape in enumerate(shapes)]
    ends = torch.tensor([0, experts - 1, experts // 2, 0, experts - 1, experts // 3])
    chosen = torch.stack([ends, (ends + 1) % experts], 1)
    modes = [observe(_on_copy(module, stacks, chosen, training), inputs) for training in (True, False)]
    for gate in _gates(module):
        form = Form(gate, stacks.transposed)
        if all(_agree(seen, observe(_expected(form, chosen), inputs)) for seen in modes):
            _require_no_further_experts(module, stacks, form, chosen, inputs)
            return form
    raise NotFusable("on a probe its experts are not SiLU or GELU gates between two products")


def _require_no_further_experts(
    module: nn.Module, stacks: Stacks, form: Form, chosen: Tensor, inputs: list[Tensor]
) -> None:
    """Some models number experts without weights, such as identities, after the others."""
    chosen, seen = torch.stack([chosen[:, 0], torch.full_like(chosen[:, 0], stacks.experts)], 1), None
    # transformers' decorator has faster versions of a forward, which leave such rows unwritten.
    with suppress(NotFusable):
        seen = observe(_on_copy(module, stacks, chosen, True, inspect.unwrap(type(module).forward)), inputs)
    if seen is not None and not _agree(seen, observe(_expected(form, chosen), inputs)):
        raise NotFusable("it has further experts without weights")


def _agree(seen: list[Tensor], expected: list[Tensor]) -> bool:
    """Token by token, and expert by expert. An expert's single rows are sums that may cancel."""
    return agree([each.flatten(1) for each in seen], [each.flatten(1) for each in expected])


def _gates(module: nn.Module) -> Iterator[Gate]:
    """The commonest comes first. A limit and a sharpness are looked for among the module's attributes."""
    numbers = sorted({float(v) for v in vars(module).values() if type(v) in (int, float) and 0 < v < 100})
    for interleaved, kind in product((False, True), (SILU, GELU_TANH, GELU)):
        yield Gate(kind, interleaved)
    for limit, interleaved in product([*numbers, math.inf], (False, True)):
        yield Gate(SILU, interleaved, limit)
        yield from (Gate(SILU, interleaved, limit, sharpness, 1.0) for sharpness in numbers if 1 < sharpness < 2)


def _on_copy(
    module: nn.Module, stacks: Stacks, chosen: Tensor, training: bool, forward: Callable[..., Any] = own_forward
) -> Callable[..., Any]:
    def function(input: Tensor, scales: Tensor, *parameters: Tensor) -> Any:
        named = dict(zip(stacks.names, parameters, strict=True))
        return call_on_copy(module, named, training, (input, chosen, scales), forward)

    return function


def _expected(form: Form, chosen: Tensor) -> Callable[..., Tensor]:
    def function(input: Tensor, scales: Tensor, first: Tensor, second: Tensor, *biases: Tensor) -> Tensor:
        output = reference(input, scales, first, second, biases[0] if biases else None, chosen, form)
        shares = ((chosen[..., None] == torch.arange(len(first))) * scales[..., None]).sum(1)
        return output + shares @ biases[1] if biases else output

    return function
