"""What only shows when the device isn't the host: where an optimizer's state is, and who takes the CPU's step."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from support import weaving
from support.cases import slow
from support.fitting import Task, assert_close, fit, oracle, speed
from support.gpus import accelerator, gpu_index, on_gpus, on_live_gpus
from support.models import MLP
from support.ranks import rank
from torch import nn, optim
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from speed_strategy.hosts import cores, thread_count
from speed_strategy.hosts.topology import Core, allowed_cpus

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


class Small(MLP):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList()


class Unknown(optim.RMSprop):
    """The engine can't know what a subclass computes, and so leaves its state unsharded."""


def on_device(value):
    return torch.tensor(value, device="cuda")


# No fused kernel of ours takes these.
OPTIMIZERS = {
    "capturable": partial(optim.NAdam, eps=1e-4, capturable=True),
    "fused": partial(optim.AdamW, eps=1e-4, amsgrad=True, fused=True),
    "lr on the device": lambda params: optim.Adam(params, on_device(3e-3), eps=1e-4, capturable=True, foreach=True),
    "scalars on the device": partial(optim.ASGD, foreach=True),
    "replicated": partial(Unknown, lr=3e-3, eps=1e-4, momentum=0.5),
}


class KeepsItsOptimizer(Task):
    def __init__(self, name):
        super().__init__(Small)
        self.name, self.kept = name, None

    def configure_optimizers(self):
        self.kept = self.kept or OPTIMIZERS[self.name](self.parameters())
        return self.kept

    def on_train_batch_end(self, *_):
        """As a scheduler would, which changes a tensor in place."""
        self.kept.param_groups[0]["lr"] *= 0.9


def fit_on_gpu(task, strategy, steps=2, ckpt_path=None):
    return fit(task, strategy, ckpt_path, accelerator=accelerator(), max_steps=steps)


def outcome(model, optimizer):
    """Where a scalar of the state is after a fit may differ from DDP's. The options may not."""
    saved = optimizer.state_dict()
    values = {"weights": dict(model.state_dict()), "state": saved["state"]}
    return tree_map(lambda value: value.to("cpu", copy=True), values), repr(saved["param_groups"])


def assert_same(actual, expected, case):
    try:
        assert_close(actual[0], expected[0])
        assert actual[1] == expected[1]
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from error


def modes_for(name):
    return [{}] if name == "replicated" else [{}, {"offload_optimizer": True}]


def assert_all_same(actual, expected, case):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, f"{case}, result {index}")


@pytest.mark.parametrize(
    ("layout", "name"), [*(("one", name) for name in OPTIMIZERS), ("nccl", "capturable"), slow("nccl", "replicated")]
)
def test_a_second_fit_and_a_resumed_one_go_on_with_the_optimizers_state(layout, name, tmp_path):
    def script(make_strategy):
        task = fit_on_gpu(KeepsItsOptimizer(name), make_strategy())
        task.trainer.save_checkpoint(tmp_path / "half.ckpt")
        yield outcome(fit_on_gpu(task, make_strategy(), 1), task.kept)
        # What the strategy leaves must also do for one of Lightning's own.
        yield outcome(fit_on_gpu(task, oracle(), 1), task.kept)
        task = fit_on_gpu(KeepsItsOptimizer(name), make_strategy(), 3, tmp_path / "half.ckpt")
        yield outcome(task, task.kept)

    def run():
        expected = list(script(oracle))
        for mode in modes_for(name):
            assert_all_same(script(partial(speed, **mode)), expected, mode)

    on_live_gpus(layout, run)


def test_offload_leaves_the_users_options_in_place_when_a_step_fails():
    def run():
        task = KeepsItsOptimizer("lr on the device")
        with mock.patch("torch.optim.adam.adam", side_effect=MemoryError), pytest.raises(MemoryError):
            fit_on_gpu(task, speed(offload_optimizer=True))
        (group,) = task.kept.param_groups
        assert group["capturable"] and group["lr"].is_cuda

    on_gpus("one", run)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fabric_goes_on_with_the_optimizers_state(name, tmp_path):
    def train(fabric, model, optimizer, *steps):
        for step in steps:
            fabric.backward(model(*fabric.to_device(weaving.batch(model, step))))
            optimizer.step()
            optimizer.zero_grad()

    def script(strategy, name):
        fabric = weaving.launched(strategy, accelerator="cuda")
        model, optimizer = weaving.set_up(fabric, Small, lambda model: OPTIMIZERS[name](model.parameters()))
        train(fabric, model, optimizer, 0, 1)
        fabric.save(tmp_path / "half.ckpt", {"optimizer": optimizer})
        train(fabric, model, optimizer, 2)
        fabric.load(tmp_path / "half.ckpt", {"optimizer": optimizer})
        train(fabric, model, optimizer, 3)
        # Another model makes the engine start anew, from state on the host.
        fabric.setup(Small())
        train(fabric, model, optimizer, 4)
        fabric.strategy.teardown()
        model.module(*fabric.to_device(weaving.batch(model, 5))).backward()
        optimizer.optimizer.step()
        return outcome(model, optimizer)

    def run():
        expected = script(oracle(), name)
        for mode in modes_for(name):
            assert_same(script(weaving.speed(**mode), name), expected, mode)

    on_live_gpus("one", run)


@pytest.mark.parametrize("name", ["capturable", "replicated"])
def test_composer_goes_on_with_the_optimizers_state(name, tmp_path):
    pytest.importorskip("composer.devices")

    def run():
        from composer.devices import DeviceGPU
        from support import composing

        def trainer_for(name, algorithms, **options):
            return composing.make_trainer(
                composing.Task(Small),
                algorithms,
                lambda model: OPTIMIZERS[name](model.parameters()),
                device=DeviceGPU(gpu_index(), allow_tf32=False),
                precision="fp32",
                max_duration="2ba",
                **options,
            )

        def script(name, make_algorithms):
            first = trainer_for(name, make_algorithms())
            first.fit()
            first.save_checkpoint(str(tmp_path / "half.pt"))
            first.fit(duration="1ba")
            yield outcome(first.state.model, first.state.optimizers[0])
            resumed = trainer_for(name, make_algorithms(), load_path=str(tmp_path / "half.pt"))
            resumed.fit(duration="1ba")
            yield outcome(resumed.state.model, resumed.state.optimizers[0])

        expected = list(script(name, list))
        for mode in modes_for(name):
            assert_all_same(script(name, lambda mode=mode: [composing.speed(**mode)]), expected, mode)

    on_gpus("one", run)


def placement(*_):
    return torch.get_num_threads(), allowed_cpus()


def as_under_torchrun_on_eight_cores():
    thread_count._given = os.environ["OMP_NUM_THREADS"] = "1"
    thread_count._is_torchruns = lambda _: True
    cores.read_cores = lambda _: tuple(Core(name=index, cpus=(index,)) for index in range(8))
    cores.read_limits = dict


class NotesItsThreads(Task):
    def on_before_optimizer_step(self, _):
        self.seen = placement()
        (self.in_worker,) = DataLoader([0], num_workers=1, collate_fn=placement, multiprocessing_context="fork")


def test_ranks_that_offload_share_the_hosts_cores_and_stay_unbound():
    def run():
        as_under_torchrun_on_eight_cores()
        cpus = allowed_cpus()
        for mode, threads in (({}, 1), ({"offload_optimizer": True}, 4)):
            task = fit_on_gpu(NotesItsThreads(Small), speed(**mode), 1)
            assert (task.seen, task.in_worker, placement()) == ((threads, cpus), (1, cpus), (1, cpus))
        torch.set_num_threads(1 + 2 * rank())
        assert fit_on_gpu(NotesItsThreads(Small), speed(offload_optimizer=True), 1).seen == (1 + 2 * rank(), cpus)

    on_gpus("nccl", run)
