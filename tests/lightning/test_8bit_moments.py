"""No block of moments has two owners, so sharding changes no code. tests/ops compares the optimizer with torch's."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.cases import each_once, slow
from support.fitting import Task, assert_close, fit, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Irregular
from support.optimizers import grouped
from support.saving import KINDS, SameBatches, SaveAt, assert_identical, strategy, trained, write

from speed_strategy.ops import FusedAdamW8bit
from speed_strategy.runtime.report import model_state_bytes
from speed_strategy.zero.offload import pipeline

SETUPS = ["speed_stage_1", "speed_stage_2", "stage 2, state in a file", "stage 3", "stage 3, all in a file"]
IN_A_FILE = SETUPS[-1]
eight_bit = grouped(partial(FusedAdamW8bit, lr=3e-3, eps=1e-4))
full = grouped(partial(torch.optim.AdamW, lr=3e-3, eps=1e-4))


@each_once(setup=SETUPS, model=[Irregular, ConvNet])
def test_has_ddps_bits_at_every_stage(setup, model):
    def run():
        options = {"max_steps": 5, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
        expected = once(lambda: outcome(fit(Task(model, eight_bit), strategy("ddp"), **options)), model)
        with patch.object(pipeline, "CHUNK_SIZE", 128):
            assert_identical(outcome(fit(Task(model, eight_bit), strategy(setup), **options)), expected)

    on_live_ranks(2, run)


@pytest.mark.parametrize("model", [slow(MLP), ConvNet])
def test_resumes_with_the_same_bits_on_another_number_of_ranks(model, tmp_path):
    task, options = partial(SameBatches, model, eight_bit), {"precision": "bf16-mixed"}

    def save():
        write(tmp_path / "single", task(), strategy("speed"), **options)
        write(tmp_path / "sharded", task(), strategy(IN_A_FILE, **KINDS["sharded"]), **options)

    def resume():
        expected = trained(fit(task(), strategy("speed"), max_steps=6, **options))
        for setup, kind in (IN_A_FILE, "single"), ("speed", "sharded"):
            assert_identical(trained(fit(task(), strategy(setup), tmp_path / kind, max_steps=6, **options)), expected)

    # Sums of equal bf16 gradients are exact, and so are these means.
    on_live_ranks(2, save)
    on_live_ranks(4 if model is MLP else 1, resume)


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_a_run_may_change_between_8_and_32_bits(kind):
    def run():
        expected = fit(Task(ConvNet, full), strategy("ddp"), max_steps=7)
        write("32", Task(ConvNet, full), strategy("stage 3", **KINDS[kind]))
        fit(
            task := Task(ConvNet, eight_bit),
            strategy(IN_A_FILE, **KINDS[kind]),
            "32",
            max_steps=5,
            callbacks=[SaveAt("8", 5)],
        )
        assert "exp_avg_codes" in trained(task)["state"][0][0]
        last = fit(Task(ConvNet, full), strategy("speed"), "8", max_steps=7)
        # Four steps of 4e-3 at most, each within a few percent.
        assert_close(last.state_dict(), expected.state_dict(), 1e-3)
        assert trained(last)["state"][0][0].keys() == trained(expected)["state"][0][0].keys()

    on_live_ranks(2, run)


def test_a_split_parameter_takes_about_8_bytes():
    class Wide(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Linear(640, 100, bias=False))

        def batch(self, generator):
            return (torch.randn(4, 640, generator=generator),)

        def forward(self, inputs):
            return super().forward(inputs).float().square().mean()

    class Measured(Task):
        def on_train_batch_end(self, *_):
            engine = self.trainer.strategy.runtime.engine
            (bucket,), (sharded,) = engine.partition.buckets, engine.partition.sharded.values()
            (slot,), (gradient,) = bucket.infos, bucket.gradients.items
            tensors = [*bucket.weights.owned(slot), gradient.local, *sharded.state.shards[slot].values()]
            self.seen = [sum(each.nbytes for each in tensors if each.ndim), model_state_bytes(engine, False)[0]]

    task = fit(
        Measured(Wide, lambda model: FusedAdamW8bit(model.parameters())), speed(), max_steps=2, precision="bf16-mixed"
    )
    assert task.seen == [8.125 * 64_000] * 2
