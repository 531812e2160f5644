"""Optimizers that need each tensor in full, and are sharded by giving each to one rank."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.cases import each_once, slow, slow_except
from support.fitting import Task, assert_close, fit, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Irregular
from support.optimizers import Orthogonal, adafactor, grouped, off_the_ties
from support.ranks import rank
from support.saving import KINDS, SameBatches, assert_identical, strategy, trained, write

from speed_strategy.zero.optim import native_step
from speed_strategy.zero.params import init

SETUPS = ["speed_stage_1", "speed_stage_2", "stage 2, state in a file", "stage 3", "stage 3, all in a file"]
IN_A_FILE = SETUPS[-1]
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with torch 2.9")


class WithMuon(Task):
    """Muon for the matrices and AdamW for the rest, as torch advises."""

    def __init__(self, model=MLP):
        super().__init__(model)
        self.automatic_optimization = False

    def configure_optimizers(self):
        matrices, rest = ([p for p in self.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
        return torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(rest, eps=1e-4)

    def training_step(self, *_):
        self.manual_backward(self.loss(self.global_step // 2))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.05, "value")
            optimizer.step()
            optimizer.zero_grad()

    def on_train_end(self):
        if (runtime := getattr(self.trainer.strategy, "runtime", None)) is not None:
            running = runtime.engine
            shards = running.partition.sharded[self.trainer.optimizers[0]].state.shards
            self.kept = {slot.name: state["momentum_buffer"].numel() for slot, state in shards.items()}
            self.splits = any(bucket.weights.half_dtype for bucket in running.partition.buckets)


class WithMuonOnSameBatches(WithMuon):
    stands_for = (0,)


@needs_muon
@pytest.mark.parametrize("setup", slow_except(SETUPS, "speed_stage_2", IN_A_FILE))
def test_muon_matches_ddp_at_every_stage_and_each_matrix_has_one_rank(setup):
    def run():
        with patch.object(native_step, "_ROUND", 1000 if "3" in setup else 10_000):
            task = fit(WithMuon(), strategy(setup), max_steps=10)
        assert_close(outcome(task), once(lambda: outcome(fit(WithMuon(), strategy("ddp"), max_steps=10))))
        return task.kept, {name: param.numel() for name, param in task.named_parameters() if param.ndim == 2}

    (first, sizes), (second, _) = on_live_ranks(2, run)
    assert (first | second, len(first) + len(second)) == (sizes, len(sizes))
    assert abs(sum(first.values()) - sum(second.values())) <= max(sizes.values())


@needs_muon
def test_muon_steps_the_masters_of_split_weights():
    def run():
        options = {"max_steps": 2, "precision": "bf16-mixed"}
        expected = trained(fit(WithMuon(off_the_ties), strategy("ddp"), **options))
        for setup in "speed", IN_A_FILE:
            task = fit(WithMuon(off_the_ties), strategy(setup, fuse=False), **options)
            assert task.splits
            assert_close(trained(task), expected, 1e-6)

    on_live_ranks(2, run)


@needs_muon
def test_muon_resumes_on_another_number_of_ranks(tmp_path):
    # A mean over three ranks would round, and Muon's bf16 iteration magnifies that.
    def save():
        for kind in "single", "sharded":
            write(tmp_path / kind, WithMuonOnSameBatches(), strategy("stage 3", **KINDS[kind]), step=4)

    def resume():
        expected = trained(fit(WithMuonOnSameBatches(), strategy("ddp"), max_steps=10))
        for setup, kind in ("ddp", "single"), (IN_A_FILE, "single"), ("speed", "sharded"):
            task = fit(WithMuonOnSameBatches(), strategy(setup), tmp_path / kind, max_steps=10)
            assert_close(trained(task), expected)

    on_live_ranks(2, save)
    on_live_ranks(1, resume)


class NothingEmpty(Irregular):
    """Adafactor divides by the number of elements."""

    def __init__(self):
        super().__init__()
        self.empty = torch.nn.Parameter(torch.ones(1, 1))


@each_once(setup=SETUPS, model=[NothingEmpty, ConvNet])
@pytest.mark.parametrize("ranks", [1, slow(2), 3])
def test_adafactor_matches_ddp_at_every_stage(setup, ranks, model):
    def train(setup):
        options = {"max_steps": 5, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        return outcome(fit(Task(model, adafactor), strategy(setup), **options))

    on_live_ranks(ranks, lambda: assert_close(train(setup), once(lambda: train("ddp"), model)))


def test_each_group_of_ranks_has_its_own_owners():
    def run():
        expected = outcome(fit(Task(MLP, adafactor), strategy("ddp"), max_steps=3))
        assert_close(outcome(fit(Task(MLP, adafactor), strategy("stage 3", shard_size=2), max_steps=3)), expected)

    on_live_ranks(4, run)


@pytest.mark.parametrize("optimizer", [adafactor, grouped(Orthogonal)], ids=["Adafactor", "declared"])
def test_state_of_any_shape_resumes_on_another_number_of_ranks(optimizer, tmp_path):
    task, declared = partial(SameBatches, ConvNet, optimizer), partial(strategy, tensorwise_optimizer=True)

    def save():
        for kind in "single", "sharded":
            write(tmp_path / kind, task(), declared("stage 3", **KINDS[kind]))

    def resume():
        expected = fit(task(), strategy("ddp"), max_steps=6)
        for setup, kind in ("ddp", "single"), ("stage 3", "single"), ("speed", "sharded"):
            resumed = fit(task(), declared(setup), tmp_path / kind, max_steps=6)
            assert_close(trained(resumed), trained(expected))
            calls = [each.trainer.optimizers[0].param_groups[0].get("calls") for each in (resumed, expected)]
            assert calls[0] == calls[1]

    on_live_ranks(3, save)
    on_live_ranks(2, resume)


def test_state_may_be_read_on_one_rank_and_stay_sharded_after_the_fit():
    class Reading(Task):
        def on_train_batch_end(self, *_):
            if rank() == 1 and self.global_step == 2:
                self.seen += [state["row_var"].clone() for state in self.optimizers().state.values() if len(state) > 2]

    def run():
        expected = fit(Reading(MLP, adafactor), strategy("ddp"), max_steps=4)
        with patch.object(init, "_SMALL_MODEL", 0):
            task = fit(Reading(MLP, adafactor), strategy("stage 3"), max_steps=4)
        task.trainer.save_checkpoint("after")
        assert_close(task.seen, expected.seen)
        assert_close(torch.load("after")["optimizer_states"][0]["state"], trained(expected)["state"][0])

    on_live_ranks(2, run)


def test_stopping_changes_no_bit_of_a_master():
    def run():
        task, options = partial(Task, MLP, adafactor), {"precision": "bf16-mixed"}
        expected = trained(write("saved", task(), strategy(IN_A_FILE, **KINDS["background"]), **options))
        assert_identical(trained(fit(task(), strategy(IN_A_FILE), "saved", max_steps=4, **options)), expected)

    on_live_ranks(2, run)


def test_what_cannot_work_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(ValueError, match="keep only tensorwise_optimizer"):
        speed(tensorwise_optimizer=True, elementwise_optimizer=True)
    offloaded = {"offload_optimizer": True, "nvme_path": tmp_path}
    with pytest.raises(ValueError, match="tensorwise_optimizer=True"):
        fit(Task(MLP, grouped(Orthogonal)), speed(**offloaded))
    with pytest.raises(ValueError, match="which Orthogonal may count as several steps"):
        fit(Task(MLP, grouped(Orthogonal)), speed(tensorwise_optimizer=True, **offloaded))
