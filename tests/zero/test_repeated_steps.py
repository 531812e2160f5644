"""What the engine keeps from one step to the next saves work, and never changes a result or holds on to memory."""

import copy
import sys
import weakref
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from speed_strategy.config import SpeedConfig
from speed_strategy.ops import FusedLAMB
from speed_strategy.ops.optim.grad_norm import SumOfSquares
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.optim.fused_step import UpdatePlan
from speed_strategy.zero.params.split_parameter import SplitParameter


class Run:
    def __init__(self, layers, optimizer, autocast_dtype):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        self.weight, self.bias = self.model[1].weight, self.model[1].bias
        params = list(self.model.parameters())
        self.optimizer = optimizer([{"params": params[:3]}, {"params": params[3:]}], lr=0.01)
        self.autocast = torch.autocast("cpu", enabled=autocast_dtype is not None)
        self.engine = Engine(
            self.model, SpeedConfig(bucket_size=256), device=torch.device("cpu"), world_size=1,
            autocast_dtype=autocast_dtype, timeout=timedelta(seconds=5),
        )  # fmt: skip
        self.engine.partition_for([self.optimizer])

    @property
    def sharded(self):
        return self.engine.partition.sharded[self.optimizer]

    def backward(self):
        with self.autocast:
            loss = self.model(torch.randn(3, 8)).float().square().sum()
        self.optimizer.zero_grad()
        with self.engine.backward([loss], last=True):
            loss.backward()

    def step(self, before_update=lambda run: None):
        self.backward()
        self.engine.sharded(self.optimizer).clip_by_norm(1.0)
        with torch.no_grad():
            before_update(self)
        self.optimizer.step()


@contextmanager
def running(layers=3, optimizer=torch.optim.AdamW, autocast_dtype=torch.bfloat16):
    run = Run(layers, optimizer, autocast_dtype)
    try:
        yield run
    finally:
        run.engine.close(failed=False)


def calls_in_a_step(layers):
    events = []
    with running(layers) as run:
        for _ in range(3):
            run.step()
        sys.setprofile(lambda frame, event, _: events.append((event, frame.f_globals.get("__name__", ""))))
        try:
            run.step()
        finally:
            sys.setprofile(None)
    return sum(event == "call" and module.startswith("speed_strategy.zero") for event, module in events)


def test_python_calls_for_each_parameter_stay_within_budget():
    """A GPU waits for the host in a small model's step, and the host's time follows this count."""
    assert (calls_in_a_step(48) - calls_in_a_step(16)) / (2 * 32) <= 15


def load_other_state(run):
    saved = copy.deepcopy(run.optimizer.state_dict())
    saved["state"][2]["exp_avg"].mul_(3)
    run.optimizer.load_state_dict(saved)


def load_into_shards(run):
    saved = copy.deepcopy(run.sharded.state.state_dict())
    saved["state"][2]["exp_avg"].mul_(3)
    run.sharded.state.load_state_dict(saved)


def rebind_step_count(run):
    run.sharded.state.state_dict()["state"][2]["step"].data = torch.tensor(40.0)


def move_between_groups(run):
    first, second = run.optimizer.param_groups
    second["params"].insert(0, first["params"].pop())


CHANGES = {
    "lr of one group": lambda run: run.optimizer.param_groups[1].update(lr=0.3),
    "groups": move_between_groups,
    "loaded state": load_other_state,
    "state loaded into shards": load_into_shards,
    "replaced moment": lambda run: run.optimizer.state[run.weight].update(exp_avg=torch.ones(8, 8)),
    "cleared state": lambda run: run.optimizer.state.clear(),
    "rebound step count": rebind_step_count,
    "rebound weight": lambda run: setattr(run.weight, "data", torch.eye(8)),
    "rebound bias": lambda run: setattr(run.bias, "data", torch.ones(16)[::2]),
    "bias moved": lambda run: setattr(run.bias, "data", torch.ones(8)),
    "moment moved": lambda run: run.sharded.state.state_dict()["state"][2]["exp_avg"].set_(torch.ones(8, 8)),
    "weight read": lambda run: run.weight.sum(),
    "frozen weight": lambda run: run.weight.requires_grad_(False),
    "gradient read": lambda run: run.weight.grad.sum(),
    "gradient dropped": lambda run: setattr(run.weight, "grad", None),
    "gradient deleted": lambda run: delattr(run.weight, "grad"),
    "gradient replaced": lambda run: setattr(run.weight, "grad", torch.eye(8).flip(0).t()),
    "gradients clamped": lambda run: run.sharded.clip_by_value(0.01),
}


def result_of(change, afresh, monkeypatch, **options):
    launches = UpdatePlan.launches
    with monkeypatch.context() as patch, running(**options) as run:
        if afresh:
            patch.setattr(UpdatePlan, "launches", lambda plan, *args: plan.forget() or launches(plan, *args))
        for index in range(6):
            run.step(change) if index == 2 else run.step()
    return run.model.state_dict(), run.optimizer.state_dict()["state"]


def assert_same_as_planning_afresh(change, monkeypatch, **options):
    kept, afresh = (result_of(change, afresh, monkeypatch, **options) for afresh in (False, True))
    torch.testing.assert_close(kept, afresh, rtol=0, atol=0)


@pytest.mark.parametrize("autocast_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_change_between_steps_gives_what_planning_afresh_gives(change, autocast_dtype, monkeypatch):
    assert_same_as_planning_afresh(CHANGES[change], monkeypatch, autocast_dtype=autocast_dtype)


def test_parameter_takes_the_options_of_its_new_group(monkeypatch):
    def two_rates(groups, lr):
        return torch.optim.AdamW([groups[0], groups[1] | {"lr": 0.3}], lr=lr)

    assert_same_as_planning_afresh(move_between_groups, monkeypatch, optimizer=two_rates)


@pytest.mark.parametrize(("before", "after"), [(0.0, 0.9), (0.9, 0.0)])
def test_momentum_can_be_switched_between_steps(before, after, monkeypatch):
    def switch(run):
        for group in run.optimizer.param_groups:
            group["momentum"] = after

    assert_same_as_planning_afresh(switch, monkeypatch, optimizer=partial(torch.optim.SGD, momentum=before))


def test_lamb_uses_the_trust_ratios_of_each_step(monkeypatch):
    assert_same_as_planning_afresh(lambda run: None, monkeypatch, optimizer=FusedLAMB)


def test_tables_are_made_once_while_only_the_learning_rate_changes(monkeypatch):
    with running() as run:
        run.step()
        monkeypatch.setattr(UpdatePlan, "_make", None)
        run.step(lambda run: [group.update(lr=0.5) for group in run.optimizer.param_groups])


@pytest.mark.parametrize("change", ["bias moved", "rebound bias", "rebound weight", "gradient replaced"])
def test_kept_tables_follow_tensors_to_new_memory_as_torch_does(change):
    with running(autocast_dtype=None, optimizer=partial(torch.optim.AdamW, eps=1e-4)) as run:
        for index in range(5):
            run.step(CHANGES[change]) if index == 2 else run.step()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    for index in range(5):
        optimizer.zero_grad()
        model(torch.randn(3, 8)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if index == 2:
            CHANGES[change](model[1])
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("values", [torch.ones(4), torch.ones(2, 4), torch.ones(8, dtype=torch.float16)])
def test_parameter_that_no_longer_fits_its_table_is_refused(values):
    with running() as run:
        run.step()
        run.step()
        before = run.bias.data
        with pytest.raises(RuntimeError, match=r"1\.bias changed from \(8,\) torch.float32"):
            run.step(lambda run: setattr(run.bias, "data", values))
        run.bias.data = before


def test_kept_sum_of_squares_follows_its_tensors():
    kept, first = SumOfSquares(), [torch.randn(5), torch.randn(70_000), torch.randn(3).bfloat16()]
    others = [[each * 2 for each in first], first[::-1], first[:2], [each.double() for each in first], first]
    for tensors in (first, *others):
        assert kept(tensors).item() == pytest.approx(sum(each.double().square().sum() for each in tensors).item())
    with pytest.raises(ValueError, match="must be contiguous"):
        kept([torch.ones(10)[::2], *first[1:]])
    assert torch.equal(kept(first), SumOfSquares()(first))
    memories = [*map(memory_of, first)]
    del first, others, tensors
    assert all(memory.expired() for memory in memories)


def memory_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def test_replaced_tensors_are_freed_at_once():
    with running() as run:
        run.step()
        run.step()
        bias = memory_of(run.bias)
        run.bias.data = torch.ones(8)
        assert bias.expired()

        moment = memory_of(next(iter(run.sharded.state.shards.values()))["exp_avg"])
        load_into_shards(run)
        assert moment.expired()

        run.step()
        half = memory_of(run.weight._split.half)
        run.weight.detach()
        assert type(run.weight) is not SplitParameter and half.expired()


def test_gradients_are_freed_before_the_next_ones_are_made():
    with running() as run:
        run.step()
        run.step()
        grads = [memory_of(item.local) for bucket in run.engine.partition.buckets for item in bucket.gradients.items]
        run.optimizer.zero_grad()
        with run.engine.backward([], last=True):
            pass
        assert all(grad.expired() for grad in grads)


def keep_as_another_gradient(grad):
    other = torch.zeros(8, 8)
    other.grad = grad
    return lambda: other.grad


@pytest.mark.parametrize("keep", [lambda grad: lambda: grad, keep_as_another_gradient], ids=["in Python", "in C++"])
def test_gradient_put_aside_keeps_its_values_through_later_steps(keep):
    with running() as run:
        run.step()
        run.step()
        expected = run.weight.grad.clone()
    with running() as run:
        run.step()
        run.step()
        kept = keep(run.weight.grad)
        run.step()
        assert torch.equal(kept(), expected) and not torch.equal(run.weight.grad, expected)


def test_next_gradient_has_no_trace_of_the_last():
    with running() as run:
        run.step()
        run.weight.grad.seen = True
        watched = weakref.ref(run.bias.grad)
        run.step()
        assert not hasattr(run.weight.grad, "seen") and watched() is None
