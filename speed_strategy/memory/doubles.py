"""Stand-ins for a model's tensors and optimizers, so that an estimate changes nothing of the user's."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer


@contextmanager
def doubled(model: nn.Module, double: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Give the modules a double of each parameter and buffer. Attributes that they get meanwhile are dropped."""
    doubles: dict[Tensor, Tensor] = {buffer: double(buffer) for buffer in model.buffers()}
    doubles |= {param: nn.Parameter(double(param), param.requires_grad) for param in model.parameters()}
    originals = [(module, vars(module)) for module in model.modules()]
    # Code that keeps a parameter somewhere else would give it a gradient.
    grads = {param: param.grad for param in model.parameters()}
    try:
        for module, own in originals:
            copies = {name: copy.copy(value) for name, value in own.items() if isinstance(value, list | dict | set)}
            for kind in ("_parameters", "_buffers"):
                copies[kind] = {name: doubles.get(tensor) for name, tensor in own[kind].items()}
            object.__setattr__(module, "__dict__", own | copies)
        yield doubles
    finally:
        for module, own in originals:
            object.__setattr__(module, "__dict__", own)
        for param, grad in grads.items():
            param.grad = grad


def double_of(optimizer: Optimizer, doubles: Mapping[Tensor, Tensor]) -> Optimizer:
    """The same optimizer, for the doubles and without state."""
    twin = object.__new__(type(optimizer))
    groups = [group | {"params": [doubles.get(p, p) for p in group["params"]]} for group in optimizer.param_groups]
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    return twin
