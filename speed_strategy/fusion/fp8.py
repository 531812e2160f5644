"""Chooses the linear layers that run in fp8, and runs a gated MLP of three such layers as one op."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.fusion import patch
from speed_strategy.fusion.activations import KERNEL_KINDS, Activation
from speed_strategy.fusion.logits.head import find_heads
from speed_strategy.fusion.report import FusionReport
from speed_strategy.fusion.tracing import trace
from speed_strategy.ops.activation_kernel import SILU
from speed_strategy.ops.core.autocast import autocast_dtype, is_linear_layer
from speed_strategy.ops.core.library import is_compiled, needs_reference
from speed_strategy.ops.fp8.cast import ALIGNMENT
from speed_strategy.ops.fp8.linear import Fp8Products, fp8_gated_mlp, fp8_linear

# A cast takes time for each element, and a product saves time for each multiplication. Below these the casts win.
FEWEST_FEATURES = 512
FEWEST_TOKENS = 256


def check_gpu(device: torch.device) -> None:
    """This starts CUDA, so it waits until the ranks have started."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        raise ValueError(
            f"fp8=True needs a GPU of compute capability 8.9 or more (Ada, Hopper or later), but {device} is a "
            f"{torch.cuda.get_device_name(device)}, which has {major}.{minor}. Remove fp8=True."
        )


def convert_layers(model: nn.Module, report: FusionReport, keeps_weights: bool) -> None:
    """Swap the forward of the layers that suit fp8, and note in the report why the others don't."""
    reasons = dict(_by_place(model))
    for name, module in model.named_modules():
        if not is_linear_layer(module):
            continue
        if reason := reasons.get(module) or _by_itself(module):
            report.not_fp8[name] = reason
            continue
        patch.install(module, patch.Fusion("fp8", Fp8Layer(type(module) is not nn.Linear, keeps_weights)))
        report._patched.append(module)
        report.fp8.append(name)


def _by_place(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in model.modules():
        for name, child in parent.named_children():
            if "router" in name.lower():
                yield from ((module, "it routes tokens to experts") for module in child.modules())
            elif "experts" in parent._modules:
                yield child, "it routes tokens to experts"
        # Lightning unwraps a compiled LightningModule, and leaves this mark on it.
        if is_compiled(parent) or vars(parent).get("_compiler_ctx") is not None:
            yield from ((module, "torch.compile runs its own forward") for module in parent.modules())
    for head in find_heads(model):
        yield from ((module, "it makes the logits") for module in head.modules())


def _by_itself(layer: Any) -> str | None:
    if patch.installed(layer) is not None or patch.forward_is_replaced(layer):
        return "other code has replaced its forward"
    if min(layer.weight.shape) < FEWEST_FEATURES:
        return f"it has fewer than {FEWEST_FEATURES} inputs or outputs"
    if any(size % ALIGNMENT for size in layer.weight.shape):
        return f"its sizes aren't multiples of {ALIGNMENT}"
    return None


class Fp8Layer:
    """A layer's forward. A call that doesn't suit fp8 runs the layer's own."""

    def __init__(self, transposed: bool, keeps_weight: bool) -> None:
        self.products = Fp8Products(transposed, keeps_weight)

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            weight, bias = layer.weight, layer.bias
            if (features := _suitable_width(*args)) and self.outputs_for(features, *args, weight, bias):
                return fp8_linear(args[0], weight, bias, self.products)
        return patch.own_forward(layer, *args, **kwargs)

    def outputs_for(self, features: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> int:
        """The layer's number of outputs, or 0 unless it takes so many inputs and would work in 16 bits."""
        # Otherwise each read of a split or sharded parameter's attribute would run its __torch_function__.
        with DisableTorchFunctionSubclass():
            if needs_reference(input, weight, bias) or weight.ndim != 2 or weight.device != input.device:
                return 0
            outputs, inputs = reversed(weight.shape) if self.products.transposed else weight.shape
            if inputs != features or (inputs | outputs) % ALIGNMENT or (bias is not None and bias.shape != (outputs,)):
                return 0
            dtype = autocast_dtype(input.device)
            if dtype is None and input.dtype == weight.dtype and (bias is None or bias.dtype == input.dtype):
                dtype = input.dtype
        return outputs if dtype in (torch.bfloat16, torch.float16) else 0


def _suitable_width(input: Any) -> int:
    """The size of the input's last dimension, or 0 unless it is an ordinary tensor with enough tokens."""
    if not patch.is_plain(input) or input.ndim < 2:
        return 0
    width = input.shape[-1]
    return width if input.numel() >= FEWEST_TOKENS * width else 0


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
    width = _suitable_width(input)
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
