"""Steps optimizers side by side, on the same gradients."""

import io

import pytest
import torch
from ops.cases import BF16, F16, F32
from torch.nn import Parameter

from speed_strategy.ops.optim.master_weights import join_master

each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=["fp32", "bf16", "fp16"])
each_half = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "fp16"])


def make_parameters(dtype=F32, device="cpu"):
    return [Parameter(torch.randn(shape, device=device).to(dtype)) for shape in ((7, 5), (33,), (), (0, 2))]


def twins(parameters, dtype=None):
    return [Parameter(parameter.detach().to(dtype or parameter.dtype, copy=True)) for parameter in parameters]


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_grads(*optimizers):
    for first, *others in zip(*map(parameters_of, optimizers), strict=True):
        first.grad = torch.randn_like(first)
        for other in others:
            other.grad = first.grad.to(other, copy=True)


def train(*optimizers, steps=3):
    for _ in range(steps):
        set_grads(*optimizers)
        for optimizer in optimizers:
            optimizer.step()


def masters(optimizer):
    def master(parameter):
        state = optimizer.state[parameter]
        extra = state.get("master_remainder", state.get("master_weight"))
        return parameter.detach() if extra is None else join_master(parameter, extra)

    return [master(parameter) for parameter in parameters_of(optimizer)]


def assert_close(ours, theirs):
    torch.testing.assert_close(masters(ours), [p.detach() for p in parameters_of(theirs)], rtol=1e-6, atol=1e-6)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
