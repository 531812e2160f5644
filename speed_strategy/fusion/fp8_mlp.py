"""Runs a gated MLP whose three layers are in fp8 as one op."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from speed_strategy.fusion import patch
from speed_strategy.fusion.activations import KERNEL_KINDS, Activation
from speed_strategy.fusion.fp8 import Fp8Layer, suitable_width
from speed_strategy.fusion.tracing import trace
from speed_strategy.ops.activation_kernel import SILU
from speed_strategy.ops.fp8.linear import fp8_gated_mlp


def with_fp8_mlp(fusion: patch.Fusion, module: nn.Module, activations: Mapping[nn.Module, Activation]) -> patch.Fusion:
    """`fusion` is the module's without fp8. It stays for other modules, and for calls that the op doesn't cover."""
    graph = trace(module) if any(_fp8_layer(child) for child in module.children()) else None
    if graph is None or (found := _match(graph)) is None:
        return fusion
    names, act = found
    activation = activations.get(module._modules[act.target]) if act.op == "call_module" else None  # type: ignore[arg-type, index]
    if activation is None and (act.target is not F.silu or act.kwargs.get("inplace")):
        return fusion
    kind = SILU if activation is None else KERNEL_KINDS[activation.kind]

    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        children: Any = module._modules
        as_probed = activation is None or activation.confirmed.can_be_left_out(children.get(act.target))
        if len(args) == 1 and not kwargs and as_probed:
            layers = [children.get(name) for name in names]
            forwards: list[Any] = [_fp8_layer(layer) for layer in layers]
            if all(forwards) and all(layer.bias is None and patch.unobserved(layer) for layer in layers):
                weights = [layer.weight for layer in layers]
                if _fit_together(args[0], forwards, weights):
                    return fp8_gated_mlp(args[0], weights, [forward.products for forward in forwards], kind)
        return fusion.run(module, *args, **kwargs)

    return patch.Fusion(fusion.op, run)


def _fp8_layer(module: Any) -> Fp8Layer | None:
    fusion = patch.installed(module) if type(module) is nn.Linear else None
    return fusion.run if fusion is not None and isinstance(fusion.run, Fp8Layer) else None


def _fit_together(input: Any, forwards: list[Fp8Layer], weights: list[Any]) -> bool:
    width = suitable_width(input)
    hidden = width and forwards[0].outputs_for(width, input, weights[0], None)
    if not hidden or forwards[1].outputs_for(width, input, weights[1], None) != hidden:
        return False
    return forwards[2].outputs_for(hidden, input, weights[2], None) > 0


def _match(graph: fx.Graph) -> tuple[list[Any], fx.Node] | None:
    """If the graph is just `down(act(gate(x)) * up(x))`, the names of gate, up and down, and the call of `act`."""
    if len(nodes := list(graph.nodes)) != 7:
        return None
    input, *_, product, down, output = nodes
    if output.args != (down,) or not _calls_child(down, product):
        return None
    if product.target not in (operator.mul, torch.mul) or len(product.args) != 2 or product.kwargs:
        return None
    for act, up in (product.args, product.args[::-1]):
        gate = act.args[0] if isinstance(act, fx.Node) and len(act.args) == 1 else None
        if _calls_child(gate, input) and _calls_child(up, input) and gate is not up:
            return [gate.target, up.target, down.target], act  # type: ignore[union-attr]
    return None


def _calls_child(node: Any, argument: fx.Node) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_module" and node.args == (argument,) and not node.kwargs
