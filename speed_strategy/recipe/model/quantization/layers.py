"""Layers whose weights are packed. They unpack one to use it, and again in backward, so autograd keeps no copy.

A layer keeps its object, and gets a subclass of its class. Its `weight` becomes the frozen parameter `weight_nf4` or
`weight_int8`, and reading `weight` unpacks that.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from speed_strategy._compat import has_storage, top_saved_tensors_hooks
from speed_strategy.ops.core.autocast import autocast_dtype, is_linear_layer, operand, without_autocast
from speed_strategy.ops.core.library import applying
from speed_strategy.ops.core.stand_ins import laid_out, layout_of
from speed_strategy.overrides import overriding
from speed_strategy.recipe.model.quantization.packing import multiply, pack, unpack
from speed_strategy.sizes import format_size


class Packed(NamedTuple):
    """How a weight is stored. `shape` is that of what was packed: a Conv1D's is transposed, as in bitsandbytes."""

    parameter: str
    quantization: str
    shape: torch.Size
    transposed: bool

    def pack(self, weight: Tensor) -> Tensor:
        return pack(weight.t() if self.transposed else weight, self.quantization)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        weight = unpack(packed, self.shape, self.quantization, dtype)
        return weight.t() if self.transposed else weight


class QuantizedLayer(nn.Module):
    """What the two kinds of layer below have in common.

    Attributes:
        packed: By the names that the weights had.
        weight_dtype: The dtype that they would have now.
    """

    packed: dict[str, Packed]
    weight_dtype: torch.dtype

    @property
    def weight_shapes(self) -> dict[str, torch.Size]:
        """Of its parameters as they were. Fusion and the counts of weights and of arithmetic go by these."""
        shapes = {name: param.shape for name, param in self.named_parameters(recurse=False)}
        for name, stored in self.packed.items():
            del shapes[stored.parameter]
            shapes[name] = stored.shape[::-1] if stored.transposed else stored.shape
        return shapes

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("packed", ()) and name not in self._parameters:
            return self.packed[name].unpack(self.bytes_of(name), self.weight_dtype)
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)

    def bytes_of(self, name: str) -> Tensor:
        packed: Any = self._parameters[self.packed[name].parameter]
        if type(packed) is nn.Parameter:
            return packed
        # At stage 3, this gathers it as for a product. Any other use would unshard its whole bucket.
        with without_autocast(packed.device):
            return operand(packed)


class UnpackingLayer(QuantizedLayer):
    """Has its weights for the length of a call, so its own forward or a fused one runs unchanged, as experts need."""

    _updates: Mapping[str, Callable[[Tensor], Tensor]] = {}

    def updating(self, name: str, update: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """In the block, the layer computes with what `update` makes of this weight. That may change it in place."""
        return overriding(self, _updates={**self._updates, name: update})

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        device = self.get_parameter(next(iter(self.packed.values())).parameter).device
        weights = {
            name: _Remade(functools.partial(self._weight, name, self._updates.get(name)), device).make()
            for name in self.packed
        }
        with overriding(self, **weights), _remaking():
            return super()._call_impl(*args, **kwargs)

    def _weight(self, name: str, update: Callable[[Tensor], Tensor] | None) -> Tensor:
        packed = self.bytes_of(name)
        weight = self.packed[name].unpack(packed, autocast_dtype(packed.device) or self.weight_dtype)
        return weight if update is None else update(weight)


class _QuantizedLinear(QuantizedLayer):
    """A layer that is known to be one product, which then is one node of the graph."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else operand(self.bias)
        return _linear(operand(input), self.bytes_of("weight"), bias, self.packed["weight"])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, packed: Tensor, bias: Tensor | None, stored: Packed) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.stored = stored
        output = multiply(input, packed, stored.shape, stored.quantization, bias)
        return output.detach()  # Autograd would forbid changing a view in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_input = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = grad @ unpack(ctx.saved_tensors[0], ctx.stored.shape, ctx.stored.quantization, grad.dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        return grad_input, None, grad_bias, None


_linear = applying(_Linear)


class _Remade:
    """What autograd keeps of an unpacked weight. In backward it holds the weight until its last use is over."""

    def __init__(self, weight: Callable[[], Tensor], device: torch.device) -> None:
        self._weight, self._device, self._dtype = weight, device, autocast_dtype(device)

    def make(self) -> Tensor:
        weight = self._weight()
        vars(weight.untyped_storage())["_speed_remade"] = self
        return weight

    @functools.cached_property
    def again(self) -> Tensor:
        with torch.no_grad(), torch.autocast(self._device.type, self._dtype, self._dtype is not None, False):
            return self._weight()


def _remaking() -> torch.autograd.graph.saved_tensors_hooks:
    """Only the innermost hooks apply, so these pass all other tensors on to those of checkpointing or of stage 3."""
    keep, restore = top_saved_tensors_hooks(False) or (Tensor.detach, lambda tensor: tensor)

    def save(tensor: Tensor) -> tuple[_Remade | None, Any]:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and has_storage(tensor)
        remade = getattr(tensor.untyped_storage(), "_speed_remade", None) if is_plain else None
        return remade, keep(tensor) if remade is None else layout_of(tensor)

    def load(saved: tuple[_Remade | None, Any]) -> Tensor:
        return restore(saved[1]) if saved[0] is None else laid_out(saved[0].again, saved[1])

    return torch.autograd.graph.saved_tensors_hooks(save, load)


@functools.cache
def _subclass(ours: type, kind: type) -> type:
    return type(f"Quantized{kind.__name__}", (ours, kind), {"__module__": __name__})


def quantize(layer: Any, name: str, weight: nn.Parameter, quantization: str) -> None:
    """`weight` is, or is about to be, the layer's parameter `name`. It stays there as a *placeholder*, without memory,
    since transformers and peft go on asking for it while they set the model up."""
    if not isinstance(layer, QuantizedLayer):
        kind: type = type(layer)
        layer.__class__ = _subclass(_QuantizedLinear if is_linear_layer(layer) else UnpackingLayer, kind)
        vars(layer).update(packed={}, weight_dtype=weight.dtype)
    transposed = isinstance(layer, Conv1D)
    shape = weight.shape[::-1] if transposed else weight.shape
    stored = layer.packed[name] = Packed(f"{name}_{quantization}", quantization, shape, transposed)
    layer.register_parameter(stored.parameter, nn.Parameter(stored.pack(weight), requires_grad=False))
    if not weight.is_meta:
        weight.data = weight.new_zeros(()).expand(weight.shape)


def quantized_layers(model: nn.Module) -> list[QuantizedLayer]:
    return [module for module in model.modules() if isinstance(module, QuantizedLayer)]


def drop_placeholders(model: nn.Module) -> None:
    for layer in quantized_layers(model):
        # In one order on all ranks, though one that loads the weights gets them in its files' order.
        for name, stored in sorted(layer.packed.items()):
            layer._parameters.pop(name, None)
            layer._parameters[stored.parameter] = layer._parameters.pop(stored.parameter)


def count_weights(model: nn.Module) -> tuple[int, int, int]:
    """How many weights the model has, how many of them are packed, and the bytes that those take."""
    stored = [(layer, each) for layer in quantized_layers(model) for each in layer.packed.values()]
    packed = sum(each.shape.numel() for _, each in stored)
    size = sum(layer.get_parameter(each.parameter).numel() for layer, each in stored)
    return sum(param.numel() for param in model.parameters()) - size + packed, packed, size


def describe_packed(model: nn.Module) -> list[str]:
    _, count, size = count_weights(model)
    return (
        [f"Quantised: {count:,} frozen weights in {format_size(size)}, {size / count:.3f} bytes each"] if count else []
    )
