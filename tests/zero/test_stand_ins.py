"""Tensors that have no memory answer every call as the real tensor would, or raise."""

import copy
import pickle
import warnings
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
from support import torchscript
from support.families import VOCABULARY, build
from support.ranks import on_ranks
from support.touching import as_data, capped, doubled
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from speed_strategy import fuse
from speed_strategy.config import SpeedConfig
from speed_strategy.fusion.logits.lazy import LazyLogits
from speed_strategy.ops.core import stand_ins
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.grads import lazy_grad
from speed_strategy.zero.grads.lazy_grad import LazyGrad
from speed_strategy.zero.params.split_parameter import SplitParameter
from speed_strategy.zero.state_dict.lazy_tensor import fetching


@contextmanager
def layer_after_backward(managed):
    torch.manual_seed(0)
    layer = nn.Linear(4, 4)
    engine = Engine(
        layer, SpeedConfig(), device=torch.device("cpu"), world_size=1, autocast_dtype=torch.bfloat16,
        timeout=timedelta(seconds=5),
    )  # fmt: skip
    engine.partition_for([torch.optim.AdamW(layer.parameters() if managed else [torch.zeros(1)])])
    with torch.autocast("cpu"):
        loss = layer(torch.randn(3, 4)).square().sum()
    with engine.backward([loss], last=True):
        loss.backward()
    assert (type(layer.weight) is SplitParameter) == (type(layer.weight.grad) is LazyGrad) == managed
    yield layer
    engine.close(failed=False)


def under_a_dispatch_mode(tensor):
    with FlopCounterMode(display=False):
        return torch.tensor(tensor)


def with_torch_function_off(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.data + tensor


def as_data_and_written(tensor):
    return as_data(tensor).mul_(2)


USES = {
    "Parameter": lambda t: (param := nn.Parameter(t), isinstance(param, nn.Parameter)),
    "tensor": torch.tensor,
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.float64),
    "asarray": lambda t: torch.asarray(t, copy=True),
    "Tensor": torch.Tensor,
    "Variable": lambda t: copy.deepcopy(torch.autograd.Variable(t)),
    "scripted": lambda t: torchscript.script(doubled)(t),
    "under a dispatch mode": under_a_dispatch_mode,
    "under inference mode": torch.inference_mode()(lambda t: as_data(t).clone()),
    "with torch function off": with_torch_function_off,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "in a list": lambda t: torch.stack([t, t]),
    "by keyword": lambda t: torch.add(torch.ones(4), other=t),
    "as a source": lambda t: torch.empty(4, 4).copy_(t),
    "as an indexed source": lambda t: (lambda o: (o.__setitem__(0, t), o)[1])(torch.zeros(2, 4, 4)),
    "new_tensor": lambda t: torch.zeros(1).new_tensor(t),
    "aten": lambda t: torch.ops.aten.mul.Tensor(t, t),
    "foreach": lambda t: torch._foreach_norm([t])[0],
    "data": as_data_and_written,
    "as_subclass": lambda t: t.as_subclass(torch.Tensor),
    "set_": lambda t: t.set_(torch.ones(4, 4)),
    "iteration": list,
    "format": lambda t: f"{t}",
    "outside autocast": lambda t: nn.functional.linear(torch.ones(4), t),
}
# Addresses, uninitialised memory, counters, and calls that aren't about one tensor's values.
VARYING = {"data_ptr", "const_data_ptr", "new", "share_memory_", "pin_memory", "cuda", "xpu", "mtia", "ipu", "backward"}
RESHAPING = {"set_", "resize_"}


def use_of(name):
    def use(tensor):
        attribute = getattr(tensor, name)
        return attribute() if callable(attribute) else attribute

    return use


def result_of(use, pick, managed):
    with layer_after_backward(managed) as layer, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = use(pick(layer))
        except Exception as error:
            return type(error).__name__
        return [comparable(result), comparable(pick(layer))]


def comparable(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), repr(value.detach().to_dense().tolist())
    if isinstance(value, tuple | list):
        return [comparable(part) for part in value]
    return repr(value) if isinstance(value, int | float | str | torch.dtype | torch.device | None) else "other"


@pytest.mark.parametrize("pick", [lambda m: m.weight, lambda m: m.weight.grad], ids=["weight", "gradient"])
def test_no_tensor_call_sees_the_stand_in(pick):
    names = [name for name in dir(torch.Tensor) if not name.startswith("_") and name not in VARYING | RESHAPING]
    uses = USES | {name: use_of(name) for name in names}
    differing = {
        name: (actual, expected)
        for name, use in uses.items()
        if (actual := result_of(use, pick, True)) != (expected := result_of(use, pick, False))
    }
    assert differing == {}


def lazy_logits():
    model, tokens = build("llama"), torch.arange(3, VOCABULARY).repeat(2, 1)
    expected = model(tokens).logits.detach()
    fuse(model)
    logits = model(tokens).logits
    assert type(logits) is LazyLogits
    return logits, expected


def in_a_checkpoint():
    expected = torch.randn(3, 4)
    return fetching(expected, lambda: expected), expected


def test_lazy_gradients_are_made_as_backward_begins_where_they_split_no_freed_block(monkeypatch):
    nodes = []

    def vacate(*args, **kwargs):
        nodes.append(torch._C._current_autograd_node().name())
        stand_ins.vacate(*args, **kwargs)

    monkeypatch.setattr(lazy_grad, "vacate", vacate)
    with layer_after_backward(managed=True):
        assert nodes == ["SumBackward0", "SumBackward0"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lazy_logits, in_a_checkpoint])
@pytest.mark.parametrize("use", [torch.tensor, as_data, lambda t: torchscript.script(doubled)(t) / 2])
def test_other_stand_ins_give_their_values_past_torch_function(use, make):
    stand_in, expected = make()
    torch.testing.assert_close(use(stand_in).detach(), expected)


@pytest.mark.parametrize("method", ["data_ptr", "const_data_ptr"])
def test_native_code_that_asks_for_an_address_gets_an_error_with_the_way_out(method):
    with layer_after_backward(managed=True) as layer:
        for tensor in layer.weight, layer.weight.grad, lazy_logits()[0], in_a_checkpoint()[0]:
            # As C++ would, which knows no __torch_function__.
            with torch._C.DisableTorchFunction(), pytest.raises(RuntimeError) as raised:
                getattr(tensor, method, tensor.data_ptr)()
            assert "Pass that code the tensor's .data" in (stand_ins.explain(raised.value) or str(raised.value))
            assert tensor.data.data_ptr()


@pytest.mark.filterwarnings("ignore")
def test_kernel_that_torchscript_has_fused_gets_values():
    def run():
        # On a GPU it fuses by default.
        torch._C._jit_override_can_fuse_on_cpu(True)
        torch._C._jit_set_te_must_use_llvm_cpu(False)
        scripted = torchscript.script(capped)
        for _ in range(4):
            with layer_after_backward(managed=True) as layer, torch.no_grad():
                torch.testing.assert_close(scripted(layer.weight.grad), capped(layer.weight.grad))
        assert "TensorExprGroup" in str(torch.jit.last_executed_optimized_graph())

    on_ranks(1, run)
