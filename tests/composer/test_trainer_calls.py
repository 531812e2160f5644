import copy
import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import composer
import pytest
import torch
from composer.core import State
from composer.models import HuggingFaceModel
from support.cases import slow
from support.composing import (
    MixedPrecisionCPU,
    Task,
    Watch,
    assert_matches_ddp,
    decoupled_adamw,
    fit,
    loader,
    make_trainer,
    outcome,
    speed,
)
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet, Llama
from support.optimizers import unknown
from support.ranks import on_ranks, outcomes_on_ranks, rank
from torch import nn

from speed_strategy.composer import Speed
from speed_strategy.zero.offload.mmap_weights import is_mapped
from speed_strategy.zero.params import init

BOTH = ["stage 2", "stage 3"]


class Predicting(Task):
    def forward(self, batch):
        return super().forward(batch).reshape(1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_eval_predict_and_further_fits_match_ddp(ranks):
    def use(algorithms):
        trainer = make_trainer(task := Predicting(ConvNet), algorithms, max_duration="4ba")
        data, seen = loader(task.dataset(), 48), []
        for duration in None, "3ba":
            trainer.eval(data)
            trainer.fit(duration=duration)
            seen += trainer.predict(data)
            task.net.layers[0].weight.data.mul_(0.9)
        trainer.eval(data)
        assert {type(param) for param in task.parameters()} == {nn.Parameter}
        trainer.close()
        return outcome(trainer), seen

    def run():
        expected = use([])
        assert_close([use([speed(config)]) for config in BOTH], [expected, expected])

    on_live_ranks(ranks, run)


def test_ranks_have_the_same_weights_once_the_trainer_is_made():
    def use(algorithms):
        teacher = Watch("fit_start", lambda state: copy.deepcopy(state.model.state_dict()))
        trainer = make_trainer(task := Task(ConvNet), algorithms, callbacks=[teacher], max_duration="1ba")
        before = copy.deepcopy(task.state_dict())
        trainer.fit()
        return before, teacher.seen

    on_live_ranks(2, lambda: assert_close([use([speed(config)]) for config in BOTH], [use([])] * 2, 0))


def test_ranks_may_differ_in_their_number_of_micro_batches_only_while_summing_locally():
    def options():
        rows = Task().dataset()
        batches = [rows[start : start + 4 + 4 * rank()] for start in (0, 12)]
        return {"train_dataloader": batches, "max_duration": "2ba", "device_train_microbatch_size": 4}

    def run():
        assert_matches_ddp([speed(), speed("stage 3", accumulate_locally=True)], options=options)
        with pytest.raises(RuntimeError, match="The ranks are out of step"):
            fit(Task(), [speed("stage 3")], **options())

    on_ranks(2, run)


def test_automatic_micro_batching_on_one_rank_recovers_from_a_backward_pass_that_ran_out_of_memory():
    def out_of_memory(_):
        raise RuntimeError("CUDA out of memory")

    def limit(module, inputs, output):
        if len(output) > 4:
            output.register_hook(out_of_memory)

    def use(algorithms):
        trainer = make_trainer(task := Task(), algorithms, max_duration="3ba")
        task.net.first.register_forward_hook(limit)
        trainer.state.auto_microbatching = True  # Composer takes "auto" only on a GPU.
        trainer.fit()
        assert trainer.state.device_train_microbatch_size == 4
        return outcome(trainer)

    on_ranks(1, lambda: assert_close([use([speed(c)]) for c in ("stage 2", "stage 3, all in a file")], [use([])] * 2))


def test_a_second_fit_may_change_the_precision_and_the_schedule():
    def use(algorithms):
        trainer = fit(Task(), algorithms, device=MixedPrecisionCPU(2.0**10), max_duration="3ba")
        trainer.fit(duration="1ba", precision="amp_fp16", schedulers=composer.optim.ConstantScheduler(0.5))
        trainer.fit(duration="2ba", precision="fp32", device_train_microbatch_size=2)
        return outcome(trainer)

    on_live_ranks(2, lambda: assert_close(use([speed("stage 3")]), use([])))


def test_between_calls_the_model_is_the_user_s_and_no_class_has_changed():
    def run():
        classes = [State, composer.Trainer, torch.amp.GradScaler, composer.algorithms.GradientClipping]
        before = [dict(vars(kind)) for kind in (*classes, composer.trainer.trainer)]
        (task := Task()).net.first.requires_grad_(False)
        trainer = make_trainer(task, [speed("stage 3")], callbacks=[Watch("after_load", lambda s: None)])
        assert trainer.state.model.module is task
        assert [name for name, p in task.named_parameters() if not p.requires_grad] == [
            "net.first.weight",
            "net.first.bias",
        ]
        assert not hasattr(trainer.state.model, "reducer"), "DDP's buckets were never made"
        trainer.fit()
        assert_close(copy.deepcopy(trainer.state.model).module.state_dict(), task.state_dict(), 0)
        assert [dict(vars(kind)) for kind in (*classes, composer.trainer.trainer)] == before

    on_ranks(2, run)


@pytest.mark.parametrize(("event", "precision"), [("after_forward", "fp32"), ("after_loss", "amp_fp16")])
def test_a_fit_that_raised_can_be_saved_and_continued(tmp_path, event, precision):
    def use(algorithms):
        def fail(state):
            if state.timestamp.batch == 2 and not failed:
                failed.append(True)
                raise KeyError

        failed, options = [], {"device": MixedPrecisionCPU(2.0**10), "precision": precision, "max_duration": "3ba"}
        trainer = make_trainer(Task(), algorithms, callbacks=[Watch(event, fail)] if algorithms else [], **options)
        if algorithms:
            with pytest.raises(KeyError):
                trainer.fit()
            with torch.autograd.graph.disable_saved_tensors_hooks("the forward pass has left its hooks behind"):
                trainer.save_checkpoint(str(tmp_path / "failed.pt"))
        trainer.fit()
        return outcome(trainer)

    on_ranks(2, lambda: assert_close(use([speed("stage 3")]), use([]), 1e-5 if precision == "fp32" else 5e-4))


def test_a_failure_on_one_rank_ends_both():
    def fail(state):
        if rank() == 1 and state.timestamp.batch == 1:
            raise KeyError("bad batch")

    (ok, first), (_, error) = outcomes_on_ranks(
        2, lambda: fit(Task(), [speed("stage 3")], callbacks=[Watch("after_loss", fail)])
    )
    assert not ok and first != "hung"
    assert "bad batch" in error


def test_a_step_with_non_finite_gradients_is_skipped():
    def spoil(state):
        if rank() == 1:
            state.loss = state.loss * float("nan")

    def run():
        trainer = make_trainer(task := Task(), [speed(max_skipped_steps=3)], callbacks=[Watch("after_loss", spoil)])
        start = Task().state_dict()
        with pytest.raises(FloatingPointError, match="3 optimizer steps in a row"):
            trainer.fit()
        assert rank() or all(torch.equal(value, start[name]) for name, value in task.state_dict().items())

    on_ranks(2, run)


def test_hugging_face_model_is_fused_checkpointed_and_evaluated_as_under_ddp():
    from composer.metrics import LanguageCrossEntropy
    from peft import LoraConfig

    class Text(HuggingFaceModel):
        def __init__(self, **options):
            torch.manual_seed(rank())
            super().__init__(Llama().llama, use_logits=True, metrics=[LanguageCrossEntropy()], **options)

        def dataset(self):
            return [
                {"input_ids": row, "labels": row} for row in (torch.arange(32)[:, None] * 7 + torch.arange(12)) % 61
            ]

    def options():
        return {"eval_dataloader": loader(Text().dataset()), "max_duration": "3ba", "device_train_microbatch_size": 4}

    def run():
        configs = [speed(), speed("stage 3", activation_checkpointing=True)]
        assert_matches_ddp(configs, Text, options=options)
        lora = partial(Text, peft_config=LoraConfig(r=2, task_type="CAUSAL_LM"))
        assert_matches_ddp("stage 3", lora, options=options)
        watch = Watch("batch_end", lambda state: "forward" in vars(task.model.lm_head))
        fit(task := Text(), [speed()], callbacks=[watch], max_duration="1ba")
        assert (watch.seen, watch.look(None)) == ([True], False)

    on_live_ranks(2, run)


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_compile_config_matches_ddp(ranks):
    def run():
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        expected = outcome(fit(Task(), [], max_duration="3ba"))
        for config in BOTH:
            torch.compiler.reset()
            graphs.clear()
            compiling = {"backend": backend, "fullgraph": True}
            sharded = Watch("after_forward", lambda state: sum(hasattr(p, "_split") for p in state.model.parameters()))
            counted = Watch("batch_end", lambda _: len(graphs))
            options = {"compile_config": compiling, "callbacks": [sharded, counted], "max_duration": "3ba"}
            assert_close(outcome(fit(Task(), [speed(config)], **options)), expected)
            assert counted.seen[0] == counted.seen[-1] != 0
            assert [count > 0 for count in sharded.seen] == [config == "stage 3" and ranks > 1] * 3

    on_live_ranks(ranks, run)


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_large_model_never_reaches_the_device_in_full_and_trains_on_after_a_fit(tmp_path, ranks):
    class Device(MixedPrecisionCPU):
        def module_to_device(self, module):
            def note(tensor):
                moved.append(tensor.numel())
                return tensor

            with patch.object(module, "_apply", lambda _: nn.Module._apply(module, note)):
                return module.to(self._device) if isinstance(module, Task) else module

    def use(task, algorithms, **options):
        def layers_only(task):
            return decoupled_adamw(task.net.llama.model.layers)

        options |= {"max_duration": "3ba", "eval_dataloader": loader(task.dataset(), 48), "optimizer": layers_only}
        trainer = fit(task, algorithms, schedulers=None, **options)
        trainer.eval()
        # The shards that the first fit has left are of another layout.
        task.zero_grad()
        trainer.state.optimizers[0].add_param_group({"params": [task.net.llama.lm_head.weight]})
        trainer.fit(duration="1ba")
        trainer.save_checkpoint(str(tmp_path / f"{len(algorithms)}.pt"))
        state = torch.load(tmp_path / f"{len(algorithms)}.pt", weights_only=False)["state"]
        return task.state_dict(), state["model"], state["optimizers"]["DecoupledAdamW"]["state"]

    def run():
        expected = use(Task(Llama), [])
        ours = speed("stage 3, all in a file", nvme_path=tmp_path / "nvme")
        with patch.object(init, "_SMALL_MODEL", 0):
            task = ours.build(lambda: Task(Llama))
            assert is_mapped(task.net.llama.lm_head.weight)
            assert_close(use(task, [ours], device=Device()), expected)
        assert is_mapped(task.net.llama.lm_head.weight)
        assert 0 < max(moved) < ours.config.min_sharded_size

    moved = []
    on_ranks(ranks, run)
    assert list((tmp_path / "nvme").iterdir()) == []


def test_build_gives_values_to_a_model_on_the_meta_device(tmp_path):
    def on_meta():
        with torch.device("meta"):
            task = Task(MLP)
        task.net.gain = nn.Parameter(torch.tensor(1.5))
        return task

    def run():
        expected = fit(Task(), [], save_folder=str(tmp_path), save_interval="4ba").state.model.state_dict()
        ours = speed("stage 3")
        resumed = fit(ours.build(on_meta), [ours], load_path=str(tmp_path / "ep0-ba4-rank0.pt"))
        assert_close(resumed.state.model.state_dict(), expected)
        return fit(ours.build(on_meta), [ours], max_duration="2ba").state.model.state_dict()

    first, second = on_live_ranks(2, run)
    assert_close(first, second, 0)


@pytest.mark.parametrize("launcher", ["composer", "torchrun"])
def test_launchers_train_save_and_resume(tmp_path, python, launcher):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    commands = {
        "composer": ["-m", "composer", "-n", "2", "--master_addr", "127.0.0.1"],
        "torchrun": ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous],
    }
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), *sys.path])}
    command = [python, *commands[launcher], str(tests / "composer/launched.py")]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "resumed on 2 ranks, and matched DDP" in result.stdout


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stag": 3}, TypeError, "Did you mean 'stage'"),
        ({"stage": 4}, ValueError, "stage must be 1, 2 or 3"),
        ({"timeout": 60}, TypeError, "timeout must be a datetime.timedelta"),
        ({"checkpoint": "sharded"}, ValueError, "for Lightning's checkpoints only"),
        ({"background_save": True}, ValueError, "for Lightning's checkpoints only"),
        ({"save_frozen": False}, ValueError, "save_ignore_keys"),
    ],
)
def test_options_are_checked_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Speed(**options)


def test_the_optimizers_state_can_be_read_once_the_process_group_is_gone():
    def run():
        state = fit(Task(), [speed()], max_duration="1ba").state
        expected = state.get_optim_state_dict()["DecoupledAdamW"]["state"]
        torch.distributed.destroy_process_group()
        assert_close(state.get_optim_state_dict()["DecoupledAdamW"]["state"], expected, 0)

    on_ranks(2, run)


def test_repr_shows_the_options_that_were_changed():
    assert repr(Speed(stage=3, fuse=False, timeout=timedelta(seconds=5))) == "Speed(stage=3, fuse=False)"


def test_build_needs_stage_3_and_a_function():
    with pytest.raises(ValueError, match="build needs stage=3"):
        Speed().build(Task)
    with pytest.raises(TypeError, match="a function that makes the model"):
        Speed(stage=3).build(Task())


def test_what_cannot_work_is_refused_before_training():
    def run():
        for algorithms, options, message in [
            ([speed()], {"parallelism_config": {"fsdp": {}}}, "Remove parallelism_config"),
            ([speed(), speed()], {}, "Speed twice"),
            ([speed(shard_size=3)], {}, "doesn't divide the 2 ranks"),
            ([speed(param_dtype="bf16")], {}, 'needs precision="amp_bf16"'),
            ([speed("stage 3")], {"device": MixedPrecisionCPU(), "precision": "amp_fp8"}, "Transformer Engine"),
        ]:
            with pytest.raises(ValueError, match=message):
                make_trainer(Task(), algorithms, **options)
        trainer = make_trainer(Task(), [speed()])
        trainer.state.auto_microbatching = True  # Composer takes "auto" only on a GPU.
        with pytest.raises(ValueError, match="Give a number"):
            trainer.fit()
        with pytest.raises(ValueError, match="Stage 3 steps each parameter in pieces, which Unknown"):
            fit(task := Task(), [speed("stage 3")], optimizer=unknown)
        assert {type(param) for param in task.parameters()} == {nn.Parameter}

    on_ranks(2, run)
