"""`save_frozen=False`."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from support.cases import each_once
from support.fitting import Task, fit
from support.live_ranks import on_live_ranks
from support.models import MLP, Llama
from support.saving import KINDS, SaveAt, assert_identical, contents, strategy, trained, write

from speed_strategy import CheckpointError


def lora():
    from peft import LoraConfig, inject_adapter_in_model

    model = Llama()
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["q_proj", "v_proj"]), model.llama)
    return model


def frozen_first():
    model = MLP()
    model.first.requires_grad_(False)
    return model


def left_out(path):
    return {f"model.{name}" for name in MLP().state_dict()} - contents(path)["state_dict"].keys()


FIRST = {"model.first.weight", "model.first.bias"}


@each_once(setup=["speed", "stage 3"], kind=["single", "sharded"])
def test_lora_saves_its_adapters_alone_and_resumes(setup, kind):
    other = "stage 3, all in a file" if setup == "speed" else "speed"

    def run():
        expected = trained(fit(Task(lora), strategy(setup), max_steps=5))
        write("saved", Task(lora), strategy(setup, save_frozen=False, **KINDS[kind]))
        names = contents("saved")["state_dict"]
        assert len(names) == 8 and all("lora_" in name for name in names)
        assert_identical(trained(fit(Task(lora), strategy(setup), "saved", max_steps=5)), expected)
        assert len(fit(Task(lora), strategy(other), "saved", max_steps=4, precision="bf16-mixed").losses) == 1

    on_live_ranks(2, run)


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_frozen_weights_are_saved_by_default(kind):
    assert (
        on_live_ranks(2, lambda: write("s", Task(frozen_first), strategy("stage 3", **KINDS[kind])) and left_out("s"))
        == [set()] * 2
    )


@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_a_frozen_weight_that_has_changed_is_saved_ever_after(setup):
    class Changes(Task):
        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                self.model.blocks[0].requires_grad_(False)
                with torch.no_grad():
                    self.model.first.weight.mul_(0.5)

    def frozen_more():
        model = frozen_first()
        model.blocks[0].requires_grad_(False)
        return model

    def run():
        options = {"save_frozen": False, "checkpoint": "sharded"}
        write("first", Changes(frozen_first), strategy(setup, **options))
        task = fit(Task(frozen_more), strategy(setup, **options), "first", max_steps=5, callbacks=[SaveAt("second", 5)])
        task.trainer.save_checkpoint("after the fit")
        return [left_out(path) for path in ("first", "second", "after the fit")]

    assert on_live_ranks(2, run)[0] == [{"model.first.bias"}] * 3


@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_another_base_is_refused_unless_loading_is_not_strict(setup):
    def other():
        model = frozen_first()
        model.first.weight[-1, -1] += 1e-3
        return model

    def run():
        write("saved", Task(frozen_first), strategy(setup, save_frozen=False))
        assert left_out("saved") == FIRST
        with pytest.raises(CheckpointError, match=r"model\.first\.weight, and this model has other values"):
            fit(Task(other), strategy(setup), "saved")
        task = Task(other)
        task.strict_loading = False
        assert len(fit(task, strategy(setup), "saved", max_steps=4).losses) == 1
        Task.load_from_checkpoint("saved", strict=False)

    on_live_ranks(2, run)


@pytest.mark.parametrize("setup", ["speed", "stage 3"])
def test_a_base_that_was_held_in_bf16_resumes_in_fp32_only_with_the_same_values(setup):
    def base(dtype, factor=1.0):
        model = frozen_first()
        table = (torch.arange(64.0) * factor).to(dtype)
        model.table = torch.nn.Parameter(table, requires_grad=False)
        return model

    def run():
        write("saved", Task(lambda: base(torch.bfloat16)), strategy(setup, save_frozen=False))
        assert "model.table" not in contents("saved")["state_dict"]
        assert len(fit(Task(lambda: base(torch.float32)), strategy(setup), "saved", max_steps=4).losses) == 1
        with pytest.raises(CheckpointError, match=r"model\.table, and this model has other values"):
            fit(Task(lambda: base(torch.float32, 1 + 1e-6)), strategy(setup), "saved")

    on_live_ranks(2, run)


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_a_run_with_weight_averaging_resumes(kind):
    def run():
        def train(*callbacks, **options):
            chosen = strategy("speed", save_frozen=False, **KINDS[kind])
            task = Task(frozen_first)
            return fit(task, chosen, max_steps=6, callbacks=[EMAWeightAveraging(decay=0.9), *callbacks], **options)

        expected = train(SaveAt("saved", 3))
        resumed = train(ckpt_path="saved")
        assert resumed.losses == expected.losses[3:]
        assert not resumed._load_state_dict_post_hooks

    on_live_ranks(2, run)
