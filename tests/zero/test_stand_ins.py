"""A split weight and a lazy gradient answer every tensor call as the real tensor would."""

import copy
import pickle
import warnings
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.lazy_grad import LazyGrad
from speed_strategy.zero.split_parameter import SplitParameter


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


def assign_to_data(tensor):
    other = torch.zeros(4, 4)
    other.data = tensor.data
    return other


USES = {
    "Parameter": lambda t: nn.Parameter(t.data),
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
    "data": assign_to_data,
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


def assign_as_data(tensor):
    other = torch.zeros(4, 4)
    other.data = tensor
    return other + 1


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:torch.asarray")
@pytest.mark.parametrize(
    "use",
    [torch.tensor, lambda t: torch.as_tensor(t, dtype=torch.float64), lambda t: torch.asarray(t, copy=True)],
)
def test_call_that_passes_by_the_guard_gets_no_plausible_values(use):
    with layer_after_backward(managed=True) as layer:
        assert torch.equal(use(layer.weight.grad).float(), layer.weight.grad)
        for call in (use, assign_as_data):
            if torch.version.cuda is None:
                assert call(layer.weight).isnan().all()
            else:
                with pytest.raises(RuntimeError, match="weight is held in 16 bits"):
                    call(layer.weight)
