"""Confirms that a module treats each token alone, by watching the ops of its forward and backward on meta tensors.

Comparing values wouldn't do: a layer that starts at zero, as LoRA's second matrix does, hides all that lies before it.
"""

import copy
import random
import warnings
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import TorchDispatchMode, tree_leaves
from speed_strategy.zero.repeating import with_attributes

# Primes, so that a dimension's size shows whether it counts tokens.
_BATCH, _LENGTH = 10007, 10009
# For each number of dimensions, the leading sizes of a whole input and of a tile.
_PROBES = {3: ((_BATCH, _LENGTH), (1, _BATCH)), 2: ((_LENGTH,), (_BATCH,))}
# Besides views and ops that torch tags as pointwise. If one of these works across tokens, a result's shape shows it.
_HARMLESS = frozenset(
    """
    mm addmm sum mean var var_mean amax linalg_vector_norm cat stack slice_backward select_backward unsafe_split
    native_layer_norm native_layer_norm_backward fused_rms_norm fused_rms_norm_backward glu glu_backward
    to_copy copy unsafe_view empty_like zeros_like ones_like fill bernoulli native_dropout native_dropout_backward
    gelu gelu_backward elu elu_backward hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu
    leaky_relu_backward mish mish_backward softplus softplus_backward prelu_kernel prelu_kernel_backward
    masked_fill rsub
    """.split()  # noqa: SIM905
)


class NotTokenwise(Exception):
    """The message says why. It has a `__cause__` if the module couldn't be run at all."""


def input_width(module: nn.Module) -> int | None:
    """That of a linear layer, be it torch's, the transposed one of transformers, or a quantised one."""
    width = vars(module).get("in_features", vars(module).get("nx"))
    return width if type(width) is int and next(module.children(), None) is None else None


def confirm(module: nn.Module, width: int, ndim: int) -> None:
    """Raise `NotTokenwise` unless the module may be given such an input's tokens in tiles, and given them twice."""
    for training in (True, False):
        with torch.compiler.set_stance("force_eager"):
            whole, tile = (_observe(module, (*leading, width), training) for leading in _PROBES[ndim])
        if whole != tile:
            raise NotTokenwise("what it computes depends on the number of tokens")


def likeness(module: nn.Module) -> tuple[Any, ...]:
    """Modules for which this is equal need only one probe."""
    return tuple((type(each), _summary(vars(each))) for each in module.modules())


def _summary(value: Any, identify: bool = False) -> Any:
    if isinstance(value, dict):
        return tuple((key, _summary(item, identify)) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(_summary(item, identify) for item in value)
    if isinstance(value, Tensor | nn.Module) and not identify:
        return (value.shape, value.dtype) if isinstance(value, Tensor) else type(value)
    return value if isinstance(value, int | float | str) else id(value)


def _observe(module: nn.Module, shape: tuple[int, ...], training: bool) -> list[Any]:
    modules, watcher, drawn = list(module.modules()), _Watcher(shape[:-1]), random.getstate()
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            doubles = [_on_meta(each, training) for each in modules]
            input = torch.empty(shape, dtype=torch.float32, device="meta", requires_grad=True).clone()
            before = _summary(doubles, identify=True)
            with with_attributes(modules, doubles), watcher:
                output = module(input)
                if type(output) is not Tensor or output.shape[:-1] != shape[:-1]:
                    raise NotTokenwise("it doesn't return one tensor with a row for each token")
                torch.autograd.grad(output, input, torch.empty_like(output))
        if input._version or before != _summary(doubles, identify=True) or random.getstate() != drawn:
            raise NotTokenwise("it changes its input, its attributes or Python's random state")
    except NotTokenwise:
        raise
    except Exception as error:
        raise NotTokenwise(f"it raised {type(error).__name__} on a probe") from error
    finally:
        random.setstate(drawn)
    return watcher.ops


def _on_meta(module: nn.Module, training: bool) -> dict[str, Any]:
    own: dict[str, Any] = {k: copy.copy(v) if isinstance(v, list | dict | set) else v for k, v in vars(module).items()}
    for kind in ("_parameters", "_buffers"):
        own[kind] = {name: None if tensor is None else _double(tensor) for name, tensor in own[kind].items()}
    # This call leaves out the hooks, which must not see a probe.
    own.update(training=training, _compiled_call_impl=module.forward)
    width = input_width(module)
    if width is not None and not all(param.dtype.is_floating_point for param in module.parameters()):
        # Quantised layers have no kernels for meta tensors.
        matrix = torch.empty(width, own.get("out_features") or own["nf"], dtype=torch.float32, device="meta")
        own["_compiled_call_impl"] = lambda input: input @ matrix
    return own


def _double(tensor: Tensor) -> Tensor:
    return torch.empty(
        tensor.shape, dtype=torch.float32 if tensor.dtype.is_floating_point else tensor.dtype, device="meta"
    )


def _counts_tokens(size: Any) -> bool:
    return type(size) is int and size > 0 and not (size % _BATCH and size % _LENGTH)


class _Watcher(TorchDispatchMode):
    """Holds every tensor that comes from the input to one form: the tokens in their order, and then features."""

    def __init__(self, leading: tuple[int, ...]) -> None:
        super().__init__()
        self._forms = ([size for size in leading if size > 1], [prod(leading)])
        # With their scalars, which might be worked out from the number of tokens.
        self.ops: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.strip("_"), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_tokens = any(_counts_tokens(size) for tensor in tensors for size in tensor.shape)
        scalars: list[Any] = [value for value in (*args, *kwargs.values()) if isinstance(value, int | float)]
        if name == "lift_fresh":
            scalars.append(args[0].tolist() if args[0].is_cpu else None)
        if scalars or not func.is_view:
            self.ops.append((name, scalars))
        if not has_tokens:
            if torch.Tag.nondeterministic_seeded in func.tags:
                raise NotTokenwise("it draws random numbers that tokens share")
            if func._schema.is_mutable or any(map(_counts_tokens, tree_leaves((args, kwargs)))):
                raise NotTokenwise(f"its {name} keeps a state, or depends on the tokens' positions")
            return func(*args, **kwargs)
        is_view = func.is_view and name not in ("as_strided", "unfold", "diagonal")
        if is_view or torch.Tag.pointwise in func.tags or (func.namespace == "aten" and name in _HARMLESS):
            result = func(*args, **kwargs)
            if all(self._has_form(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
                return result
        raise NotTokenwise(f"its {name} may work across tokens")

    def _has_form(self, shape: torch.Size) -> bool:
        sizes = [size for size in shape if size != 1]
        tokens = [*filter(_counts_tokens, sizes)]
        return tokens in self._forms and sizes[: len(tokens)] == tokens
