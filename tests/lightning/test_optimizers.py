"""The engine's ways of stepping, for optimizers other than Adam."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.cases import each_once, pairwise, slow
from support.fitting import Task, assert_close, fit, outcome
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Irregular
from support.optimizers import PAIRS, grouped, off_the_ties
from support.saving import KINDS, SameBatches, assert_identical, strategy, trained, write

from speed_strategy.ops import FusedSGD
from speed_strategy.zero.offload import pipeline
from speed_strategy.zero.plan import Mode

SETUPS = ["speed_stage_1", "speed_stage_2", "stage 2, state in a file", "stage 3", "stage 3, all in a file"]
IN_A_FILE = SETUPS[-1]


class Watched(Task):
    """Notes how its optimizer is stepped, and which weights are split."""

    def on_train_end(self):
        if (runtime := getattr(self.trainer.strategy, "runtime", None)) is not None:
            engine = runtime.engine
            (self.mode,) = engine.partition.plan.modes.values()
            self.splits = any(bucket.weights.half_dtype for bucket in engine.partition.buckets)


@each_once(name=PAIRS, setup=SETUPS)
@pytest.mark.parametrize("ranks", [1, slow(2), 3])
def test_matches_its_oracle_under_ddp_at_every_stage(name, setup, ranks):
    def run():
        ours, theirs = map(grouped, PAIRS[name])
        options = {"max_steps": 5, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        expected = once(lambda: outcome(fit(Task(Irregular, theirs), strategy("ddp"), **options)), name)
        # torch's own classes take the kernel too, and its Adagrad has state for parameters that it never steps.
        is_torchs = PAIRS[name][1].func.__module__.startswith("torch")
        use_theirs = is_torchs and (SETUPS.index(setup) % 2 or name == "Adagrad")
        task = fit(Watched(Irregular, theirs if use_theirs else ours), strategy(setup), **options)
        assert task.mode is Mode.FUSED
        assert_close(outcome(task), expected)

    on_live_ranks(ranks, run)


@pytest.mark.parametrize("setup", ["speed", IN_A_FILE])
@pytest.mark.parametrize("name", PAIRS)
def test_split_weights_take_autocasts_step(name, setup):
    def run():
        ours, theirs = map(grouped, PAIRS[name])
        options = {"max_steps": 1, "precision": "bf16-mixed", "gradient_clip_val": 0.05}
        options["gradient_clip_algorithm"] = "value"
        expected = once(lambda: trained(fit(Task(off_the_ties, theirs), strategy("ddp"), **options)), name)
        task = fit(Watched(off_the_ties, ours), strategy(setup, fuse=False), **options)
        assert task.splits
        assert_close(trained(task), expected, 1e-6)

    on_live_ranks(2, run)


@pytest.mark.parametrize("name", [slow("SGD momentum"), "Adagrad", slow("Lion"), "LAMB"])
def test_resumes_on_another_number_of_ranks(name, tmp_path):
    ours, theirs = (partial(SameBatches, ConvNet, grouped(make)) for make in PAIRS[name])

    def save():
        write(tmp_path / "single", ours(), strategy("speed"))
        write(tmp_path / "sharded", ours(), strategy(IN_A_FILE, **KINDS["sharded"]))

    def resume():
        expected = trained(fit(theirs(), strategy("ddp"), max_steps=6))
        for task, setup, kind in (theirs, "ddp", "single"), (ours, IN_A_FILE, "single"), (ours, "speed", "sharded"):
            assert_close(trained(fit(task(), strategy(setup), tmp_path / kind, max_steps=6)), expected)

    on_live_ranks(3, save)
    on_live_ranks(2, resume)


@pairwise(name=["SGD", "Adagrad", "Lion", "LAMB"], precision=["bf16-mixed", "bf16-true"], kind=["single", "sharded"])
def test_stopping_changes_no_bit_of_a_master(name, precision, kind):
    def run():
        task, setup = partial(Task, MLP, grouped(PAIRS[name][0])), "speed" if kind == "single" else IN_A_FILE
        expected = trained(write(kind, task(), strategy(setup, **KINDS[kind]), precision=precision))
        assert_identical(trained(fit(task(), strategy(setup), kind, max_steps=4, precision=precision)), expected)
        assert ("master_remainder" in expected["state"][0].get(0, {})) == (precision == "bf16-true")

    on_live_ranks(2, run)


def test_lambs_norms_cover_all_pieces_of_an_offloaded_tensor():
    def run():
        ours, theirs = map(grouped, PAIRS["LAMB"])
        expected = trained(fit(Task(MLP, theirs), strategy("ddp"), max_steps=3))
        with patch.object(pipeline, "CHUNK_SIZE", 128):
            assert_close(trained(fit(Task(MLP, ours), strategy(IN_A_FILE), max_steps=3)), expected)

    on_live_ranks(2, run)


def test_sgd_with_dampening_runs_its_own_code():
    def run():
        make = grouped(partial(torch.optim.SGD, lr=0.02, momentum=0.9, dampening=0.3))
        expected, task = (fit(Watched(MLP, make), strategy(setup), max_steps=4) for setup in ("ddp", "stage 3"))
        assert task.mode is Mode.ELEMENTWISE
        assert_close(outcome(task), outcome(expected))

    on_live_ranks(2, run)


def test_a_weight_read_just_before_the_step_is_stepped_with_its_bf16_gradient():
    class Reading(Task):
        def on_before_optimizer_step(self, _):
            self.seen.append(self.model.first.weight.norm().item())

    def run():
        task = partial(Reading, off_the_ties, lambda model: FusedSGD(model.parameters(), 0.02))
        expected, actual = (fit(task(), strategy(s), max_steps=1, precision="bf16-mixed") for s in ("ddp", "speed"))
        assert_close(outcome(actual), outcome(expected), 1e-6)

    on_live_ranks(1, run)


def test_state_of_another_kind_of_optimizer_is_refused():
    def run():
        write("saved", Task(MLP, grouped(PAIRS["Lion"][0])), strategy("speed"))
        with pytest.raises(ValueError, match=r"keys \['exp_avg'\], but this optimizer needs \['step', 'sum'\]"):
            fit(Task(MLP, grouped(PAIRS["Adagrad"][0])), strategy("speed"), "saved")

    on_live_ranks(2, run)
