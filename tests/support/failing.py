"""Fits in which some ranks raise, are interrupted or die, on any device. Each check is called on every rank."""

import os
import signal
from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from speed_strategy.zero import failure
from support.fitting import Task, assert_close, fit, make_trainer, speed, stage_3
from support.ranks import rank

STAGES = {2: speed, 3: stage_3}
# Where a rank may fail, and how many steps have then been taken.
HOOKS = {
    "on_train_batch_start": 2, "in backward": 2, "on_before_optimizer_step": 2, "on_train_batch_end": 3,
    "validation_step": 3, "on_train_epoch_end": 3,
}  # fmt: skip
quickly = partial(patch.object, failure, "_GRACE", 0.4)


def raise_error():
    raise KeyError("the user's own")


def die():
    # A collective that is still queued would hang the other rank's GPU, and the simulator ends a process for that.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    os.kill(os.getpid(), signal.SIGKILL)


class Fails(Task):
    """In its third batch. The others go on to log with a collective of the user's, if the engine lets them."""

    def __init__(self, hook, ranks, action=raise_error, **options):
        super().__init__(**options)
        self.hook, self.ranks, self.action, self.index = hook, ranks, action, -1

    def at(self, hook):
        if hook == self.hook and self.index == 2 and rank() in self.ranks:
            self.action()

    def on_train_start(self):
        def watch(module, inputs, output):
            if output.requires_grad:
                output.register_hook(lambda _: self.at("in backward"))

        self.model.blocks[0].register_forward_hook(watch)

    def on_train_batch_start(self, batch, index):
        self.index = index
        self.at("on_train_batch_start")

    def on_before_optimizer_step(self, optimizer):
        self.at("on_before_optimizer_step")

    def on_train_batch_end(self, *_):
        self.log("steps", float(self.global_step), on_step=False, on_epoch=True, sync_dist=True)
        self.at("on_train_batch_end")
        self.trainer.strategy.reduce(torch.ones(1, device=self.device))

    def validation_step(self, _):
        self.log("loss", self.loss(0), sync_dist=True, batch_size=1)
        self.at("validation_step")

    def val_dataloader(self):
        return DataLoader(range(4)) if self.hook == "validation_step" else []

    def on_train_epoch_end(self):
        self.at("on_train_epoch_end")
        self.all_gather(torch.ones(1))


def saving(folder, **options):
    callback = ModelCheckpoint(folder, "{step}", save_on_exception=True, **options)
    return {"callbacks": [callback], "enable_checkpointing": True}


def assert_exact_after_an_exception(folder, stage, hook, ranks, strategy_options=(), **options):
    """The oracle is the same strategy, stopped in good order. The user's groups may be closed afterwards."""
    strategy, options = partial(STAGES[stage], **dict(strategy_options)), {"precision": "bf16-mixed"} | options
    expected = fit(Task(), strategy(), max_steps=HOOKS[hook], **options)
    state = expected.trainer.optimizers[0].state_dict()["state"]
    task = Fails(hook, ranks)
    with quickly(), pytest.raises(KeyError if rank() in ranks else RuntimeError):
        fit(task, strategy(), limit_train_batches=3, **saving(folder), **options)
    assert_close(task.state_dict(), expected.state_dict(), 0)
    assert_close(task.trainer.optimizers[0].state_dict()["state"], state, 0)
    saved = torch.load(folder / f"step={HOOKS[hook]}.ckpt", "cpu", weights_only=True)
    assert_close(saved["state_dict"], expected.state_dict(), 0)
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], state, rtol=0, atol=0, check_device=False)


def assert_survivors_save_what_is_left(folder, stage, hook, dead, **options):
    """Returns the checkpoint's note. A good checkpoint from the second step is there before the rank dies."""
    options = {"precision": "bf16-mixed"} | options
    strategy = partial(STAGES[stage], bucket_size=10**6)
    expected = fit(Task(), strategy(), max_steps=HOOKS[hook], **options).state_dict()
    task, checkpointing = Fails(hook, [dead], die), saving(folder, save_last=True, every_n_train_steps=1)
    trainer = make_trainer(strategy(), **checkpointing, **options)
    with quickly(), pytest.warns(UserWarning, match="because a rank has died"), pytest.raises(RuntimeError):
        trainer.fit(task)
    trainer.save_checkpoint(folder / "after.ckpt")
    assert "optimizer_states" in torch.load(folder / "last.ckpt", weights_only=True)

    damage = trainer.strategy.runtime.damage
    for name, param in task.named_parameters():
        if name in damage.missing:
            for read in param.detach, partial(torch.tensor, param), task.state_dict:
                with pytest.raises(RuntimeError, match="has no values"):
                    read()
        elif name in damage.rounded:
            assert_close(param.data, expected[name], 2**-8)
        else:
            assert_close(param.data, expected[name], 0)
    if rank() == int(dead == 0):
        saved = torch.load(folder / "after.ckpt", weights_only=True)
        assert "optimizer_states" not in saved and saved["speed_strategy"]["weights_only"] == vars(damage)
        assert_close(saved["state_dict"], {n: p.data for n, p in task.named_parameters() if n not in damage.missing}, 0)
    task.load_state_dict(expected)
    assert_close(task.state_dict(), expected, 0)
    return len(damage.rounded), len(damage.missing)
