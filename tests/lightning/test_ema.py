"""`ShardedEMA` under speed gives what Lightning's `EMAWeightAveraging` gives under DDP."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from support.cases import each_once, slow
from support.fitting import BEYOND_STAGE_2, Task, assert_close, fit, make_trainer, oracle, speed, stage_3
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet
from support.ranks import rank
from support.saving import contents
from torch.utils.data import DataLoader

from speed_strategy.lightning import ShardedEMA
from speed_strategy.ops import FusedAdamW8bit, FusedLAMB
from speed_strategy.zero.params.split_parameter import SplitParameter

OPTIONS = {"max_steps": 6, "val_check_interval": 2, "num_sanity_val_steps": 0}
IN_A_FILE = BEYOND_STAGE_2["stage 3, all in a file"]


class Validated(Task):
    def val_dataloader(self):
        return DataLoader(range(1))

    def validation_step(self, *_):
        self.seen.append(self.loss(99))


def floats(state_dict):
    """Lightning also averages counters, and truncates them."""
    return {name: value for name, value in state_dict.items() if value.is_floating_point()}


def run(task, strategy, callback, ckpt_path=None, others=(), **options):
    fit(task, strategy, ckpt_path, callbacks=[callback, *others], **OPTIONS | options)
    return floats(task.state_dict()), task.losses, task.seen


def saving(folder, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, **options)
    return {"others": [saver], "enable_checkpointing": True}


def test_bad_options_and_strategies_are_refused():
    with pytest.raises(ValueError, match="decay must be at most 1"):
        ShardedEMA(decay=999)
    with pytest.raises(ValueError, match="decay must be at least 0"):
        ShardedEMA(decay=float("nan"))
    with pytest.raises(TypeError, match="update_every_n_steps must be of type int"):
        ShardedEMA(update_every_n_steps="10ba")
    trainer = make_trainer("auto")
    trainer._accelerator_connector.strategy = FSDPStrategy()
    with pytest.raises(ValueError, match="weights that FSDPStrategy holds"):
        ShardedEMA().setup(trainer, Task(), "fit")


@pytest.mark.parametrize(
    ("ranks", "setup", "options"),
    [
        (1, "speed", {}), (2, "ddp", {}), (2, "speed", {}), (2, "speed", {"shard_size": 1}), (3, "speed", IN_A_FILE),
        slow(1, "ddp", {}), slow(1, "speed", IN_A_FILE), slow(2, "speed", IN_A_FILE), slow(3, "ddp", {}),
        slow(3, "speed", {}),
    ],
)  # fmt: skip
def test_matches_lightnings_average(ranks, setup, options):
    def check():
        expected = once(lambda: run(Validated(ConvNet), oracle(), EMAWeightAveraging(decay=0.7)))
        task = Validated(ConvNet)
        assert_close(run(task, oracle() if setup == "ddp" else speed(**options), ShardedEMA(decay=0.7)), expected)
        task.trainer.validate(task, verbose=False)
        if rank() == 0:  # In a fit, validation has the first rank's buffers.
            assert_close(task.seen[-1], task.seen[-2])

    on_live_ranks(ranks, check)


def test_follows_weights_that_are_unfrozen_and_frozen():
    class Changing(Validated):
        def on_train_batch_start(self, *_):
            self.model.first.requires_grad_(self.global_step >= 3)
            self.model.blocks[0].requires_grad_(self.global_step < 2)

        def configure_optimizers(self):
            self.model.first.requires_grad_(not self.frozen_at_first)
            return super().configure_optimizers()

    def task(frozen_at_first):
        """DDP reduces only what it has seen trainable."""
        made = Changing()
        made.frozen_at_first = frozen_at_first
        return made

    def check():
        options = {"decay": 0.7, "update_every_n_steps": 2}
        expected = run(task(False), oracle(), EMAWeightAveraging(**options), accumulate_grad_batches=2)
        for strategy in (speed(), stage_3()):
            assert_close(run(task(True), strategy, ShardedEMA(**options), accumulate_grad_batches=2), expected)

    on_live_ranks(2, check)


@each_once(kind=[getattr(torch.optim, "Muon", torch.optim.Adafactor), FusedAdamW8bit], options=[{}, IN_A_FILE])
def test_every_second_step_falls_in_each_batch_of_two_optimizers(kind, options):
    class Two(Validated):
        def __init__(self, matrices, rest):
            super().__init__()
            self.automatic_optimization, self.kinds = False, (matrices, rest)

        def configure_optimizers(self):
            matrices, rest = ([p for p in self.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
            return self.kinds[0](matrices), self.kinds[1](rest, eps=1e-4)

        def training_step(self, *_):
            self.manual_backward(self.loss(self.global_step))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def check():
        expected = run(Two(kind, FusedLAMB), oracle(), EMAWeightAveraging(decay=0.7))
        ema = ShardedEMA(decay=0.7, update_every_n_steps=2)
        assert_close(run(Two(kind, FusedLAMB), speed(**options), ema), expected)

    on_live_ranks(2, check)


def test_a_checkpoint_that_was_only_validated_is_not_resumed(tmp_path):
    def check():
        expected = run(Validated(), speed(), ema := ShardedEMA(decay=0.7), **saving(tmp_path))
        make_trainer(speed(), callbacks=[ema]).validate(Validated(), ckpt_path=tmp_path / "step=4.ckpt", verbose=False)
        assert_close(run(Validated(), speed(), ema), expected, 0)

    on_live_ranks(1, check)


def test_each_rank_averages_its_shard_of_exact_masters_and_training_is_untouched():
    class Watched(Validated):
        def on_train_batch_end(self, *_):
            if self.watching:
                assert isinstance(self.model.first.weight, SplitParameter)
                kept = self.trainer.callbacks[0]._average._storage.values["average"].values()
                self.held = sum(values.held.numel() for values in kept if values.held is not None)
            else:
                self.masters.append(self.trainer.strategy.lightning_module_state_dict()["model.first.weight"])

    def check():
        for make in (speed, lambda: speed(**IN_A_FILE)):
            plain, averaged = Watched(), Watched()
            plain.watching, plain.masters, averaged.watching = False, [], True
            fit(plain, make(), precision="bf16-mixed", **OPTIONS)
            weights, losses, _ = run(averaged, make(), ShardedEMA(decay=0.7), precision="bf16-mixed")
            assert losses == plain.losses
            if rank() == 0:
                expected = sum(w * 0.7 ** (5 - i) * (0.3 if i else 1) for i, w in enumerate(plain.masters))
                assert_close(weights["model.first.weight"], expected, 2e-7)
        return averaged.held

    held, total = on_live_ranks(2, check), sum(param.numel() for param in MLP().parameters())
    assert sum(held) == total and max(held) < 0.6 * total


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({}, "bf16-mixed"),
        (IN_A_FILE | {"checkpoint": "sharded"}, "bf16-mixed"),
        ({"checkpoint": "sharded"}, "bf16-true"),
    ],
)
def test_resuming_changes_no_bit(options, precision, tmp_path):
    def check():
        def go(ckpt_path=None, **more):
            return run(Validated(), speed(**options), ShardedEMA(decay=0.7), ckpt_path, precision=precision, **more)[0]

        expected = go(**saving(tmp_path))
        assert_close(go(tmp_path / "step=2.ckpt"), expected, 0)
        return expected

    expected = on_live_ranks(2, check)[0]
    saved = contents(tmp_path / "step=6.ckpt")["state_dict"]
    assert_close({name: value.to(expected[name].dtype) for name, value in saved.items()}, expected, 0)


def test_checkpoints_move_to_other_world_sizes_and_to_and_from_lightnings_average(tmp_path):
    def on_two():
        ours, theirs = ShardedEMA(decay=0.7), EMAWeightAveraging(decay=0.7)
        expected = run(Validated(), oracle(), theirs, **saving(tmp_path / "ddp"))[0]
        assert_close(run(Validated(), stage_3(), ours, tmp_path / "ddp/step=2.ckpt", **saving(tmp_path))[0], expected)
        assert_close(run(Validated(), oracle(), EMAWeightAveraging(decay=0.7), tmp_path / "step=4.ckpt")[0], expected)
        run(Validated(), speed(checkpoint="sharded"), ours, **saving(tmp_path / "folders"))
        run(Validated(), speed(), ours, **saving(tmp_path / "weights", save_weights_only=True))
        return expected

    def on_one():
        task = Validated()
        task.stands_for = (0, 1)
        return run(task, speed(), ShardedEMA(decay=0.7), tmp_path / "folders/step=4.ckpt")[0]

    expected = on_live_ranks(2, on_two)[0]
    assert_close(on_live_ranks(1, on_one)[0], expected)
    assert_close(dict(torch.load(tmp_path / "weights/step=6.ckpt", weights_only=True)["state_dict"]), expected)


def test_a_failed_fit_is_saved_with_its_average_and_leaves_nothing_behind(tmp_path):
    class Failing(Validated):
        def validation_step(self, *_):
            raise KeyError

    def check():
        task, ema = Failing(), ShardedEMA(decay=0.7)
        with pytest.raises(KeyError):
            run(
                task,
                speed(),
                ema,
                others=[ModelCheckpoint(tmp_path, save_on_exception=True)],
                enable_checkpointing=True,
            )
        assert {"lightning_module_state_dict", "teardown"}.isdisjoint(vars(task.trainer.strategy))
        expected = run(Validated(), speed(), ema)[0]
        assert_close(run(Validated(), speed(), ema, next(tmp_path.iterdir()))[0], expected, 0)

    on_live_ranks(1, check)
