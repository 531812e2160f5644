"""Fits one task under two strategies and compares the results."""

import logging
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from speed_strategy import SpeedStrategy
from support.models import MLP
from support.ranks import rank

# Small enough for the test models to need several buckets.
BUCKET = 500
STAGES = {
    "speed": {},
    "speed_stage_1": {"stage": 1},
    "speed_stage_2": {"accumulate_locally": False},
}
_SHARDED = {"stage": 3, "min_sharded_size": 40}
_OFFLOADED = {"offload_optimizer": True, "nvme_path": "."}
# Options for `speed()`. With a file in place of host memory, a CPU rank runs the code that offloads for a GPU.
BEYOND_STAGE_2 = {
    "stage 3": _SHARDED,
    "stage 3, kept": _SHARDED | {"keep_gathered": True, "accumulate_locally": True},
    "stage 2, state in a file": _OFFLOADED,
    "stage 3, all in a file": _SHARDED | _OFFLOADED | {"offload_parameters": True},
}
# Names for `support.saving.strategy`.
EVERY_STAGE = [*STAGES, "stage 3"]


def adamw(model):
    """Two groups. With Adam's default eps, the order of summation alone would move weights by more than 1e-5."""
    matrices = [param for param in model.parameters() if param.ndim > 1]
    rest = [param for param in model.parameters() if param.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0, "lr": 5e-3}]
    return torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-4)


class Task(pl.LightningModule):
    """Subclasses put what they observe in `seen`, which is compared too."""

    # For an oracle on one device: the ranks whose batches it takes.
    stands_for = ()

    def __init__(self, model=MLP, optimizer=adamw):
        super().__init__()
        torch.manual_seed(rank())  # The strategy has to make the ranks start alike.
        self.model = model()
        self.make_optimizer = optimizer
        self.losses = []
        self.seen = []

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.model)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def loss(self, index):
        losses = []
        for source in self.stands_for or [self.global_rank]:
            batch = self.model.batch(torch.Generator().manual_seed(1000 * index + source))
            batch = self.trainer.precision_plugin.convert_input(self.trainer.strategy.batch_to_device(batch))
            losses.append(self.model(*batch))
        return sum(losses) / len(losses)

    def training_step(self, _, index):
        micro_batches = self.trainer.accumulate_grad_batches
        loss = self.loss(self.global_step * micro_batches + index % micro_batches)
        self.losses.append(loss.item())
        return loss

    def train_dataloader(self):
        return DataLoader(range(3000))


class CatchesFailures(Task):
    """Its second backward pass fails at a layer's output, and it drops that batch."""

    def __init__(self, layers):
        super().__init__()
        self.automatic_optimization, self.layers = False, layers

    def training_step(self, _, index):
        def fail(grad):
            raise MemoryError

        self.zero_grad()
        if index != 1:
            self.manual_backward(self.loss(index))
            self.optimizers().step()
        elif self.layers:
            layer = self.model.get_submodule(self.layers[rank()])
            hook = layer.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
            with hook, pytest.raises(MemoryError):
                self.manual_backward(self.loss(index))


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def speed(name="speed", **options):
    return SpeedStrategy(**{"bucket_size": BUCKET, **STAGES[name], **options})


def stage_3(**options):
    return speed(**_SHARDED | options)


def every_stage(**options):
    yield from (speed(name, **options) for name in STAGES)
    yield stage_3(**options)


def oracle():
    return "ddp_find_unused_parameters_true" if world_size() > 1 else "auto"


def make_trainer(strategy, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    defaults = {
        "accelerator": "cpu", "devices": world_size(), "max_steps": 20, "logger": False,
        "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False,
    }  # fmt: skip
    return pl.Trainer(strategy=strategy, **defaults | options)


def fit(task, strategy, ckpt_path=None, **options):
    make_trainer(strategy, **options).fit(task, ckpt_path=ckpt_path)
    return task


def outcome(task):
    """Lightning leaves an optimizer's step counts wherever they are, so their device isn't compared."""
    states = [optimizer.state_dict()["state"] for optimizer in task.trainer.optimizers]
    return {
        "weights": task.state_dict(),
        "gradients": {name: param.grad for name, param in task.named_parameters()},
        "optimizers": tree_map_only(torch.Tensor, lambda value: value if value.ndim else value.cpu(), states),
        "losses": task.losses,
        "seen": task.seen,
    }


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_matches_ddp(make_task, strategy=None, tolerance=1e-5, **options):
    expected = outcome(fit(make_task(), oracle(), **options))
    assert_close(outcome(fit(make_task(), strategy or speed(), **options)), expected, tolerance)
