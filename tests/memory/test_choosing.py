import copy
import random
from collections import deque

import numpy
import pytest
import torch
from support import torchscript
from torch import nn

from speed_strategy import fuse
from speed_strategy.config import SpeedConfig
from speed_strategy.memory import choosing
from speed_strategy.memory.choosing import NothingFits, StageChooser
from speed_strategy.memory.modes import name_of
from speed_strategy.memory.workload import Workload

GIB = 2**30


class Unknown(torch.optim.SGD):
    pass


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A GPU with 24 GiB free, on a host with plenty."""
    monkeypatch.setattr(choosing, "free_on_gpu", lambda device: 24 * GIB)
    monkeypatch.setattr(choosing, "free_on_host", lambda: 1024 * GIB)
    monkeypatch.setattr(choosing, "free_on_disk", lambda folder: 1024 * GIB)


def choose(billions, ranks=4, optimizer=torch.optim.AdamW, rows=1, gather=lambda value: [value], fit=(), **options):
    """For a model of so many times 2^30 parameters."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(int(16 * billions))))
    model.example_input_array = torch.zeros(()).expand(rows, 8192) if rows else None
    given = {"device": torch.device("cuda"), "world_size": ranks, "autocast_dtype": torch.bfloat16} | dict(fit)
    chooser = StageChooser(SpeedConfig(stage="auto", **options), gather)
    config = chooser.choose(Workload(model=model, optimizers=[optimizer(model.parameters())], **given))
    return name_of(config), "\n".join(chooser.explanation)


@pytest.mark.parametrize(
    ("billions", "options", "expected"),
    [
        (1, {}, "stage 2"),
        (3, {"fit": {"accumulates": True}}, "stage 2, reducing each micro-batch"),
        (4.5, {}, "stage 3"),
        (3, {"ranks": 1}, "stage 2, optimizer on host"),
        (6, {}, "stage 3, optimizer on host"),
        (6, {"ranks": 1}, "stage 3, everything on host"),
        (1, {"memory_limit": "6GiB"}, "stage 3"),
        (1, {"offload_optimizer": True}, "stage 2, optimizer on host"),
        (1, {"offload_optimizer": True, "nvme_path": "x"}, "stage 2, optimizer on disk"),
        (1, {"offload_parameters": True}, "stage 3, everything on host"),
        (1, {"keep_gathered": True}, "stage 3"),
        (1, {"nvme_path": "x"}, "stage 2"),
    ],
)
def test_the_fastest_mode_that_fits_and_agrees_with_the_options_is_chosen(billions, options, expected):
    name, why = choose(billions, **options)
    assert name == expected
    assert f"chose {expected}, the fastest that fits" in why


def test_a_small_host_sends_the_state_to_disk(monkeypatch):
    monkeypatch.setattr(choosing, "free_on_host", lambda: 16 * GIB)
    name, why = choose(3, ranks=1, nvme_path="x", checkpoint="sharded")
    assert name == "stage 2, optimizer on disk"
    assert "of host memory" in why


def test_when_nothing_fits_the_error_has_each_modes_figure():
    with pytest.raises(NothingFits, match=r"(?s)24.00 GiB.*stage 2: needs 3\d\.\d\d GiB.*stage 3: needs 2\d.*may help"):
        choose(6, offload_optimizer=False)


def test_modes_that_refuse_the_optimizer_are_passed_over_with_the_reason():
    with pytest.raises(NothingFits, match="stage 3: Stage 3 steps each parameter in pieces, which Unknown"):
        choose(3, optimizer=Unknown)


def test_without_a_batch_room_is_left_for_activations():
    assert choose(3)[0] == "stage 2"
    name, why = choose(3, rows=0)
    assert name == "stage 3"
    assert "a third of the memory, 8.00 GiB, is counted for activations" in why
    name, why = choose(4.5, rows=0, offload_optimizer=False)
    assert name == "stage 3"
    assert "No mode leaves that much" in why


def test_the_rank_with_least_memory_decides():
    def with_a_smaller_gpu(value):
        is_budget = isinstance(value, tuple) and isinstance(value[0], int)
        return [value, (6 * GIB, *value[1:]) if is_budget else value]

    assert choose(1, gather=with_a_smaller_gpu)[0] == "stage 3"


class Busy(nn.Module):
    """Its forward changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.RMSNorm(4))
        self.aliases = [self.layers[0].bias]
        self.calls, self.seen, self.total = 0, [], torch.zeros(4)
        self.example_input_array = torch.ones(3, 4)

    def forward(self, rows):
        self.calls += 1
        self.seen.append(random.random())
        self.total += torch.rand(4)
        return self.layers(rows.mul_(2)) + self.aliases[0]


def choose_for(model):
    chooser = StageChooser(SpeedConfig(stage="auto", activation_checkpointing=["Linear"]), lambda value: [value])
    chooser.choose(
        Workload(model=model, optimizers=[torch.optim.AdamW(model.parameters())], device=torch.device("cpu"))
    )
    return chooser.explanation[-1]


def test_choosing_leaves_the_model_and_the_random_streams_as_they_were():
    model = Busy()
    fuse(model)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    params, attributes, pythons = [*model.parameters()], [dict(vars(m)) for m in model.modules()], random.getstate()
    assert choose_for(model) == "Activations are those of example_input_array (3, 4)."
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.calls, model.seen, model.total.tolist(), random.getstate()) == (0, [], [0] * 4, pythons)
    assert model.example_input_array.eq(1).all()
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), params, strict=True))
    for module, own in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == own.keys() and all(vars(module)[name] is own[name] for name in own)


def test_an_example_that_the_model_cannot_take_is_reported_and_done_without():
    model = Busy()
    model.example_input_array = torch.ones(3, 5)
    assert "could not be traced on example_input_array (3, 5) (RuntimeError" in (assumed := choose_for(model))
    assert "No batch is known" in assumed


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stage": 2, "memory_limit": "1GB"}, "but stage=2"), ({"stage": "auto", "memory_limit": "much"}, "such as")],
)
def test_a_limit_needs_auto_and_a_size(options, message):
    with pytest.raises(ValueError, match=f"memory_limit .*{message}"):
        SpeedConfig(**options)


def test_a_limit_may_be_written_as_a_float():
    assert SpeedConfig(stage="auto", memory_limit=2e10).memory_limit == 20_000_000_000


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_fixed_stage_leaves_no_option_open(stage):
    config = SpeedConfig(stage=stage)
    assert config.offload_optimizer is False and config.offload_parameters is False
    assert config.accumulate_locally is (stage != 3)


def test_offload_parameters_alone_is_enough_to_ask_for_offload():
    assert choose(1, offload_parameters=True, fit={"device": torch.device("cpu")})[0] == "stage 3, everything on host"
    assert choose(1, offload_parameters=True, nvme_path="x")[0] == "stage 3, everything on disk"


class Calling(nn.Module):
    def __init__(self, then=lambda self, rows: rows, **attributes):
        super().__init__()
        self.layer, self.then, self.example_input_array = nn.Linear(4, 4), then, torch.ones(3, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, rows):
        return self.then(self, self.layer(rows))


@pytest.mark.filterwarnings("ignore")
def test_sparse_quantised_and_scripted_parts_are_traced_and_left_as_they_were():
    model = Calling(
        lambda self, rows: self.scripted(rows),
        sparse=nn.Buffer(torch.eye(300).to_sparse()),
        quantised=nn.Buffer(torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)),
        scripted=torchscript.script(nn.Dropout()),
    )
    assert choose_for(model).startswith("Activations are those of")
    assert model.scripted.training


def test_a_models_own_generators_and_queues_are_left_as_they_were():
    generator = torch.Generator().manual_seed(1)

    def draw(self, rows):
        self.recent.append(self.numpys.random() + self.pythons.random())
        return rows + torch.randn(4, generator=generator) + torch.poisson(torch.ones(4), generator)

    model = Calling(draw, recent=deque(), numpys=numpy.random.default_rng(1), pythons=random.Random(1))
    assert choose_for(model).startswith("Activations are those of")
    assert generator.get_state().equal(torch.Generator().manual_seed(1).get_state()) and not model.recent
    assert model.numpys.random() == numpy.random.default_rng(1).random()
    assert model.pythons.random() == random.Random(1).random()


def test_a_guess_and_a_choice_run_forward_hooks_once_and_backward_hooks_never():
    model, calls = Calling(), []
    model.layer.register_forward_hook(lambda *_: calls.append("forward"))
    model.layer.register_full_backward_pre_hook(lambda *_: calls.append("backward"))
    chooser = StageChooser(SpeedConfig(stage="auto"), lambda value: [value])
    workload = Workload(model=model, optimizers=[torch.optim.SGD(model.parameters())], device=torch.device("cpu"))
    chooser.guess(workload)
    chooser.choose(workload)
    assert calls == ["forward"]
    model.layer.bias.requires_grad_(False)
    chooser.choose(workload)
    model(torch.ones(1, 4, requires_grad=True)).sum().backward()
    assert calls == ["forward", "forward", "forward", "backward"]
