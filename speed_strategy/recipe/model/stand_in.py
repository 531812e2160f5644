"""A model's own code at its full size, in training mode, with random weights that take no memory and little time.

It follows from the configuration alone, so every rank gets the same answers from it, whether or not it holds weights.
And no path through it is closed by a weight that starts at zero.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from speed_strategy._compat import TorchDispatchMode
from speed_strategy._transformers_compat import set_experts_implementation

SPAN = 4
_SPANS = re.compile(r".*(window|window_size|chunk_size)|floor_scale")
_RANK = 32
# Blocks that differ only in this are alike.
_NUMBER = {"layer_idx": None}
_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_DRAWS = (_aten.bernoulli, _aten.bernoulli_, _aten.uniform_, _aten.exponential_, _aten.rand, _aten.rand_like)


@contextmanager
def stand_in_for(model: PreTrainedModel, length: int) -> Iterator[PreTrainedModel]:
    """Windows and chunks that `length` tokens would exceed have only `SPAN` tokens, so that a few exceed them too."""
    config = copy.deepcopy(model.config)
    # The grouped product has no float64, without which rounding could decide a router's choice.
    set_experts_implementation(config, "eager")
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if _SPANS.fullmatch(key) and type(value) is int and SPAN < value < length:
            setattr(text, key, SPAN)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _in_float64():
        torch.default_generator.manual_seed(0)
        with torch.device("meta"):
            stand_in = type(model)(config).double()
        # As from_pretrained does, this computes the buffers. The weights are still on the meta device.
        for module in stand_in.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        stand_in.initialize_weights()
        values = torch.randn(max(sum(param.shape) for param in stand_in.parameters()) + 2**12)
        scaled = values / _RANK**0.5
        for module in stand_in.modules():
            for name, param in module.named_parameters(recurse=False):
                source, offset = scaled if param.ndim > 1 else values, int(torch.randint(2**12, ()))
                setattr(module, name, nn.Parameter(source.as_strided(param.shape, [1] * param.ndim, offset)))
        _skip_repeats(stand_in)
        with _Thrifty(scaled):
            yield stand_in.train()


def _skip_repeats(model: PreTrainedModel) -> None:
    """Of the blocks that are built and configured alike, two run, in case one hands something on to the next."""
    config = model.config.get_text_config()
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == getattr(config, "num_hidden_layers", None):
            lists = [value for value in vars(config).values() if isinstance(value, list) and len(value) == len(stack)]
            lists = [values for values in lists if values != list(range(len(stack)))]
            results: dict[str, list[Any]] = {}
            for number, block in enumerate(stack):
                kind = repr([_settings(block), [values[number] for values in lists]])
                if len(seen := results.setdefault(kind, [])) < 2:
                    seen.append(None)
                    block.register_forward_hook(partial(_remember, seen))
                else:
                    block.forward = partial(_hand_on, seen)


def _settings(block: nn.Module) -> list[Any]:
    plain = bool | int | float | str
    return [
        (type(module), {key: value for key, value in vars(module).items() if isinstance(value, plain)} | _NUMBER)
        for module in block.modules()
    ]


def _remember(results: list[Any], block: nn.Module, args: Any, result: Any) -> None:
    results[0] = result


def _hand_on(results: list[Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return hidden_states if isinstance(results[0], Tensor) else (hidden_states, *results[0][1:])


@contextmanager
def _in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Thrifty(TorchDispatchMode):
    """Multiplies by a large weight as by one of low rank, and turns dropout and a router's noise into constants."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self._address = weights.data_ptr()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS:
            # Some routers cast their input to float32, and count on their weights to have that dtype.
            *bias, rows, weight = args = [operand.to(args[-2].dtype) for operand in args]
            if weight.untyped_storage().data_ptr() == self._address and min(weight.shape[-2:]) > _RANK:
                args = *bias, rows @ weight[..., :_RANK] * (_RANK / rows.shape[-1]) ** 0.5, weight[..., :_RANK, :]
        result = func(*args, **kwargs or {})
        return result.fill_(1) if func.overloadpacket in _DRAWS else result
