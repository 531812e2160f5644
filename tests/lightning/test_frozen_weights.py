"""Under mixed precision, frozen weights take 16 bits on the device, with DDP's results and their exact values kept."""

import sys
import tempfile

import peft
import pytest
import torch
from support.experts import Mixture
from support.fitting import Task, assert_close, fit, oracle, outcome
from support.frozen import MIXED, Adapted, Frozen, held_in_16_bits
from support.live_ranks import on_live_ranks
from support.ranks import rank
from support.saving import KINDS, assert_identical, contents, strategy, write
from torch.utils.data import DataLoader

from speed_strategy.zero.params import frozen

LINEAR = ["blocks.0.weight", "blocks.1.weight"]


def assert_same_as_ddp(make_task, setup="speed", steps=4, **options):
    task = fit(make_task(), strategy(setup, **options), max_steps=steps, **MIXED)
    assert_close(outcome(task), outcome(fit(make_task(), oracle(), max_steps=steps, **MIXED)))
    return task


@pytest.mark.parametrize(
    ("saved_in", "setup", "held"),
    [
        (torch.float32, "speed", LINEAR),
        (torch.float16, "speed_stage_1", LINEAR),
        (torch.bfloat16, "speed", ["embedding.weight", *LINEAR]),
        (torch.bfloat16, "stage 3", LINEAR),
        (torch.float16, "stage 3", LINEAR),
        (torch.float32, "stage 3, all in a file", LINEAR),
    ],
)
def test_results_are_ddps_and_the_weights_come_back_exact(saved_in, setup, held):
    def run():
        task = assert_same_as_ddp(lambda: Frozen(saved_in), setup)
        assert task.held == [held] * 4 and held_in_16_bits(task.model) == []
        if rank() == 0:
            assert_identical(task.frozen(), Frozen(saved_in).frozen())

    on_live_ranks(2, run)


def test_weights_that_were_saved_in_16_bits_need_no_other_copy(monkeypatch):
    monkeypatch.setattr(frozen.FrozenSplits, "off_device", None)
    assert assert_same_as_ddp(lambda: Frozen(torch.bfloat16)).held[-1] == ["embedding.weight", *LINEAR]


def test_without_room_on_the_disk_they_stay_in_fp32(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path / "file" / "folder"))
    assert assert_same_as_ddp(Frozen).held[-1] == []


@pytest.mark.parametrize("options", [{"param_dtype": "fp32"}, {"param_dtype": "bf16"}], ids=str)
def test_param_dtype_says_which_are_held_so(options):
    task = fit(Frozen(), strategy("speed", **options), max_steps=1, **MIXED)
    assert task.held == [["embedding.weight", *LINEAR] if options["param_dtype"] == "bf16" else []]
    assert_identical(task.frozen(), Frozen().frozen())


class Meddling(Frozen):
    def __init__(self, action, steps):
        super().__init__(torch.bfloat16)
        self.action, self.steps = action, steps

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        if self.global_step in self.steps:
            self.action(self)


def read(task):
    if rank() == 0:
        task.seen.append(task.model.blocks[0].weight.norm().item())


@torch.no_grad()
def change(task):
    task.model.blocks[0].weight.mul_(1.0001 + rank())
    task.model.embedding.weight.mul_(1.0001)


def unfreeze(task):
    task.model.requires_grad_(True)


@pytest.mark.parametrize(
    ("action", "steps", "at_the_end"),
    [
        (read, [1], ["embedding.weight", *LINEAR]),
        (change, [1], LINEAR),
        (change, [1, 2, 3], LINEAR[1:]),
        (unfreeze, [2], None),
    ],
    ids=["read on one rank", "changed on each rank", "changed in each step", "unfrozen"],
)
def test_user_code_sees_and_changes_the_exact_values(action, steps, at_the_end):
    def run():
        if at_the_end is not None:
            assert assert_same_as_ddp(lambda: Meddling(action, steps)).held[-1] == at_the_end
            return
        # Once they are trained, their gradients travel in 16 bits.
        ours, ddps = (
            fit(Meddling(action, steps), each, max_steps=4, **MIXED) for each in (strategy("speed"), oracle())
        )
        assert not torch.equal(ours.model.blocks[0].weight, Meddling(action, steps).model.blocks[0].weight)
        assert_close(ours.losses[:3], ddps.losses[:3])

    on_live_ranks(2 if at_the_end else 1, run)


@pytest.mark.parametrize(("kind", "setup"), [("single", "speed"), ("sharded", "speed"), ("sharded", "stage 3")])
def test_checkpoints_have_the_exact_values_and_resume(kind, setup, tmp_path):
    path = tmp_path / "saved.ckpt"

    def run():
        first = write(path, Frozen(), strategy(setup, **KINDS[kind]), step=2, **MIXED)
        assert first.held == [LINEAR] * 3
        assert_identical({name: contents(path)["state_dict"][name] for name in first.frozen()}, first.frozen())
        other = Frozen(torch.bfloat16)
        resumed = fit(other, strategy(setup, **KINDS[kind]), ckpt_path=path, max_steps=3, **MIXED)
        assert resumed.held == [LINEAR]
        assert_identical(resumed.state_dict(), first.state_dict())

    on_live_ranks(2, run)


def test_a_checkpoint_without_them_tells_a_base_that_differs_below_16_bits(tmp_path):
    path, other = tmp_path / "saved.ckpt", Frozen()
    first = write(path, Frozen(), strategy("speed", save_frozen=False), step=2, **MIXED)
    assert first.frozen().keys().isdisjoint(contents(path)["state_dict"]) and first.held == [LINEAR] * 3
    assert_identical(
        fit(Frozen(), strategy("speed"), ckpt_path=path, max_steps=3, **MIXED).state_dict(), first.state_dict()
    )
    other.model.blocks[0].weight.data[1, 1] *= 1 + 1e-6
    with pytest.raises(Exception, match="has other values there"):
        fit(other, strategy("speed"), ckpt_path=path, max_steps=3, **MIXED)


class EncodesInWorkers(Frozen):
    def train_dataloader(self):
        def encode(_):
            return sum(block.weight.double().sum() for block in self.model.blocks)

        return DataLoader(range(8), collate_fn=encode, num_workers=2, multiprocessing_context="fork")

    def on_train_batch_start(self, batch, _):
        self.seen.append(batch.item())


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_read_the_exact_values():
    assert assert_same_as_ddp(EncodesInWorkers).held[-1] == LINEAR


def test_compiled_code_leaves_them_in_16_bits():
    def make_task():
        task = Frozen(torch.bfloat16)
        task.model.compile(backend="aot_eager")
        return task

    assert assert_same_as_ddp(make_task).held[-1] == ["embedding.weight", *LINEAR]


def test_a_lora_base_stays_in_16_bits_with_adapters_on_its_experts():
    def adapted():
        model = Mixture().to(torch.bfloat16).float()
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
        peft.inject_adapter_in_model(config, model.model)
        return model

    task = fit(Adapted(adapted), strategy("speed"), max_steps=3, **MIXED)
    large = [name for name, p in task.model.named_parameters() if p.ndim > 1 and not p.requires_grad]
    assert {name for name in large if not name.endswith("gate.weight")} <= set(task.held[-1])
    assert_close(task.losses, fit(Task(adapted), oracle(), max_steps=3, **MIXED).losses, 1e-3)
