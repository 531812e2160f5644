"""`TokenDropping` in real fits. tests/data/test_token_dropping.py checks the arithmetic of one pass."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from support.cases import each_once
from support.families import build, padded_batch
from support.fitting import Task, assert_close, fit, make_trainer, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks, once
from support.ranks import rank
from support.routing import Routed, tokens
from torch.utils.data import DataLoader

from speed_strategy.fusion import sizes
from speed_strategy.lightning import TokenDropping

# 6, 10, 14 and then all of a sequence's 20 tokens.
RAMP = {"start": 2, "end": 20, "steps": 4, "multiple_of": 2}
KEPT = [6, 10, 14, 20]


def seeded_batch(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return padded_batch()


class Language(Task):
    def __init__(self):
        super().__init__(model=lambda: build("llama", num_hidden_layers=4, use_cache=False))
        self.lengths, self.logged = [], []
        self.model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(self.watch)

    def watch(self, module, args):
        self.lengths.append((module.training, args[0].shape[1]))

    def loss(self, index):
        return self.model(**seeded_batch(1000 * index + self.global_rank)).loss

    def on_train_batch_end(self, *_):
        metrics = self.trainer.callback_metrics
        self.logged.append({name: int(value) for name, value in metrics.items() if name.startswith("data/")})

    def validation_step(self, _, index):
        self.seen.append(self.loss(index))

    def val_dataloader(self):
        return DataLoader(range(2))


def fit_dropping(task, strategy, schedule=RAMP, callbacks=(), **options):
    options = {"max_steps": 4, "limit_val_batches": 0} | options
    return fit(task, strategy, callbacks=[TokenDropping(schedule), *callbacks], **options)


def hooks_of(task):
    return sum(len(block._forward_hooks) + len(block._forward_pre_hooks) for block in task.model.model.layers)


def test_steps_follow_the_schedule_and_validation_sees_every_token():
    task = fit_dropping(Language(), "auto", accumulate_grad_batches=2, limit_val_batches=1, val_check_interval=4)
    assert [length for training, length in task.lengths if training] == [6, 6, 10, 10, 14, 14, 20, 20]
    assert [length for training, length in task.lengths if not training] == [20] * 3
    # Two micro-batches of three rows go through two whole blocks and two that drop.
    totals = torch.tensor([6 * (2 * 20 + 2 * kept) for kept in KEPT]).cumsum(0).tolist()
    assert task.logged[1::2] == [
        {"data/kept_tokens": kept, "data/layer_tokens": total} for kept, total in zip(KEPT, totals, strict=True)
    ]
    assert hooks_of(task) == 0


def test_keeping_every_token_changes_nothing():
    expected = outcome(fit(Language(), "auto", max_steps=4, limit_val_batches=0))
    assert_close(outcome(fit_dropping(Language(), "auto", lambda step: 20)), expected, 0)


@each_once(make=[speed, stage_3, partial(stage_3, activation_checkpointing=True)], ranks=[2, 1])
def test_every_stage_drops_as_ddp_does(make, ranks):
    def train(strategy):
        task = fit_dropping(Language(), strategy, accumulate_grad_batches=2, gradient_clip_val=1.0)
        return outcome(task), task.logged

    def check():
        with patch.multiple(sizes, WITHOUT_GRAD=0, AGAINST_ONE_KERNEL=0):
            (actual, logged), (expected, expected_logs) = train(make()), once(lambda: train(oracle()))
        assert_close(actual, expected)
        assert logged == expected_logs
        return logged[-1]["data/layer_tokens"]

    assert on_live_ranks(ranks, check) == [ranks * 6 * (8 * 20 + 2 * sum(KEPT))] * ranks


def test_ranks_choose_alike_only_if_they_share_a_batch():
    class SharedBatch(DDPStrategy):
        """What ModelParallelStrategy says of two tensor-parallel ranks. That one needs GPUs."""

        distributed_sampler_kwargs = property(lambda self: {"rank": 0, "num_replicas": 1})

    class SameBatch(Language):
        def loss(self, index):
            return self.model(**seeded_batch(index)).loss

    def losses():
        tasks = [fit_dropping(SameBatch(), strategy, max_steps=1) for strategy in ("ddp", SharedBatch())]
        return [(task.losses[0], task.logged[0]["data/layer_tokens"]) for task in tasks]

    (apart, shared), (other_apart, other_shared) = on_live_ranks(2, losses)
    assert apart[0] != other_apart[0]
    assert shared == other_shared and 2 * shared[1] == apart[1]


def test_resuming_equals_not_stopping(tmp_path):
    def check():
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        whole = fit_dropping(Language(), stage_3(), callbacks=[saver], enable_checkpointing=True)
        dist.barrier()
        resumed = fit_dropping(Language(), speed(), ckpt_path=tmp_path / "step=2.ckpt")
        assert_close(resumed.state_dict(), whole.state_dict())
        assert resumed.logged == whole.logged[2:]
        return rank()

    assert on_live_ranks(2, check) == [0, 1]


class TwoUpdates(Language):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(index))
        for _ in range(2):
            self.optimizers().step()
        self.zero_grad()


def test_under_manual_optimization_each_batch_is_a_step(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    whole = fit_dropping(TwoUpdates(), "auto", max_steps=8, callbacks=[saver], enable_checkpointing=True)
    assert [length for _, length in whole.lengths] == KEPT
    resumed = fit_dropping(TwoUpdates(), "auto", max_steps=8, ckpt_path=tmp_path / "step=4.ckpt")
    assert resumed.logged == whole.logged[2:]


def test_a_new_trainer_counts_anew_and_a_second_fit_goes_on():
    callback, totals = TokenDropping(RAMP), []
    for _ in range(2):
        trainer, task = make_trainer("auto", max_steps=1, limit_val_batches=0, callbacks=[callback]), Language()
        trainer.fit(task)
        totals.append(callback.layer_tokens)
    trainer.fit_loop.epoch_loop.max_steps = 2
    trainer.fit(task)
    first, second = (3 * (2 * 20 + 2 * kept) for kept in KEPT[:2])
    assert [*totals, callback.layer_tokens] == [first, first, first + second]


def test_a_large_count_is_logged_exactly():
    class FarOn(TokenDropping):
        def on_train_start(self, trainer, task):
            self.load_state_dict({"layer_tokens": 2**40 + 1})

    task = fit(Language(), "auto", callbacks=[FarOn(RAMP)], max_steps=1, limit_val_batches=0)
    assert task.logged[0]["data/layer_tokens"] == 2**40 + 1 + 3 * (2 * 20 + 2 * KEPT[0])


def test_a_failed_fit_leaves_no_hooks():
    class Failing(Language):
        def on_before_backward(self, loss):
            raise KeyError("stop")

    task = Failing()
    with pytest.raises(KeyError, match="stop"):
        fit_dropping(task, "auto")
    assert hooks_of(task) == 0


def test_a_model_left_in_evaluation_mode_is_reported():
    task = Language()
    task.model.eval()
    trainer = make_trainer("auto", max_steps=2, limit_val_batches=0, callbacks=[TokenDropping(RAMP)])
    with pytest.warns(UserWarning, match=r"no effect in step 1.*model\.train\(\)"):
        trainer.fit(task)


class Mixture(Task):
    def __init__(self):
        super().__init__(model=lambda: Routed(num_hidden_layers=4))

    def loss(self, index):
        return self.model(tokens(1000 * index + self.global_rank))


def test_a_mixture_of_experts_with_a_mask_gets_its_balancing_loss_at_stage_3():
    def check():
        options = {"schedule": lambda step: 6, "max_steps": 2}
        plain, sharded = (fit_dropping(Mixture(), strategy, **options) for strategy in (oracle(), stage_3()))
        assert sharded.model.checked == 2
        assert_close(outcome(sharded), outcome(plain))

    on_live_ranks(2, check)
