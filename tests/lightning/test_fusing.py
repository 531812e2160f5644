"""The strategy fuses the model for the length of each Trainer call."""

from functools import partial

import pytest
import torch
from support.families import VOCABULARY, build
from support.fitting import Task, assert_close, assert_matches_ddp, fit, make_trainer, oracle, speed
from support.live_ranks import on_live_ranks
from torch import nn
from torch.utils.data import DataLoader

from speed_strategy import fuse
from speed_strategy.fusion.patch import installed
from speed_strategy.ops import linear_cross_entropy
from speed_strategy.zero.params.split_parameter import SplitParameter


class Family(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.inner = build(family, tie_word_embeddings=False, use_cache=False)

    def batch(self, generator):
        return ((torch.randint(VOCABULARY, (3, 1), generator=generator) + torch.arange(16)) % VOCABULARY,)

    def forward(self, tokens):
        self.output = self.inner(tokens, labels=tokens)
        return self.output.loss


class Seeded(Task):
    def on_train_start(self):
        torch.manual_seed(self.global_rank)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_logits_read_after_the_step_on_one_rank_are_ddps(family):
    class ReadsLate(Seeded):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0 and self.global_step in (2, 4):
                self.seen.append(self.model.output.logits.detach())

    on_live_ranks(2, lambda: assert_matches_ddp(lambda: ReadsLate(partial(Family, family)), max_steps=5))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fused_ops_leave_weights_in_sixteen_bits(family):
    class Watched(Seeded):
        def on_before_optimizer_step(self, optimizer):
            layers = [m for m in self.modules() if type(m).__name__ in ("Linear", "Conv1D")]
            self.seen.append({type(layer.weight) for layer in layers})

    options = {"precision": "bf16-mixed", "max_steps": 4}
    actual, expected = (fit(Watched(partial(Family, family)), s, **options) for s in (speed(), oracle()))
    assert actual.seen == [{SplitParameter}] * 4
    assert_close(actual.losses, expected.losses, 1e-2)


def test_own_call_of_the_fused_loss_leaves_the_head_in_sixteen_bits():
    class Direct(Family):
        def forward(self, tokens):
            loss = linear_cross_entropy(self.inner.model(tokens)[0], self.inner.lm_head.weight, tokens)
            assert type(self.inner.lm_head.weight) is SplitParameter
            return loss

    losses = fit(Task(partial(Direct, "llama")), speed(), precision="bf16-mixed", max_steps=10).losses
    assert losses[-1] < losses[0]


class Counts(Task):
    def count(self, *_):
        self.seen.append(sum(installed(module) is not None for module in self.modules()))

    on_train_start = validation_step = predict_step = count


@pytest.mark.parametrize(("ranks", "on"), [(1, True), (2, True), (1, False)])
def test_each_trainer_call_fuses_and_undoes_it(ranks, on):
    def run():
        task, trainer = Counts(partial(Family, "llama")), make_trainer(speed(fuse=on), max_steps=1, limit_val_batches=1)
        trainer.fit(task)
        task.count()
        for evaluate in (trainer.validate, trainer.predict):
            evaluate(task, DataLoader([0] * ranks))
            task.count()
        return task.seen

    assert on_live_ranks(ranks, run) == [[12 * on, 0] * 3] * ranks


def test_model_that_the_user_fused_stays_fused():
    task = Counts(partial(Family, "llama"))
    fuse(task)
    fit(task, speed(), max_steps=1).count()
    assert task.seen == [12, 12]
