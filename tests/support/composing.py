"""Fits one task under Composer with and without `Speed`, and compares the results. Only tests/composer imports this."""

import logging
import warnings
from contextlib import nullcontext

import composer
import cpuinfo
import torch
from composer.devices import Device
from composer.loggers import InMemoryLogger
from composer.optim import CosineAnnealingWithWarmupScheduler, DecoupledAdamW
from composer.utils import dist
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from speed_strategy.composer import Speed
from support.fitting import BEYOND_STAGE_2, BUCKET, STAGES, assert_close
from support.models import MLP
from support.ranks import rank

# Each process's first Trainer logs the CPU's name, and finding it starts two more interpreters.
cpuinfo.get_cpu_info = lambda: {"brand_raw": "CPU"}

CONFIGS = {"stage 1": STAGES["speed_stage_1"], "stage 2": {}, "stage 2, reducing": STAGES["speed_stage_2"]}
CONFIGS |= BEYOND_STAGE_2


def speed(config="stage 2", **options):
    return Speed(**{"bucket_size": BUCKET, **CONFIGS[config], **options})


def decoupled_adamw(model, **options):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    rest = [param for param in model.parameters() if param.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 9e-4}, {"params": rest, "weight_decay": 0.0, "lr": 5e-3}]
    return DecoupledAdamW(groups, lr=3e-3, eps=1e-4, **options)


class Task(composer.ComposerModel):
    """One of support.models."""

    def __init__(self, model=MLP):
        super().__init__()
        torch.manual_seed(rank())  # Speed has to make the ranks start alike.
        self.net = model()

    def forward(self, batch):
        return self.net(*batch)

    def loss(self, outputs, batch):
        return outputs

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train=False):
        return {"mean": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs.detach())

    def dataset(self):
        batches = [self.net.batch(torch.Generator().manual_seed(seed)) for seed in range(48)]
        return TensorDataset(*(torch.cat(column)[:96] for column in zip(*batches, strict=True)))


class Watch(composer.Callback):
    """Calls a function with the state at one event, and keeps what it returns."""

    def __init__(self, event, look):
        self.event, self.look, self.seen = event, look, []

    def __reduce__(self):
        """So that `look` can pickle the state."""
        return composer.Callback, ()

    def run_event(self, event, state, logger):
        if event.value == self.event:
            self.seen.append(self.look(state))


def loader(dataset, global_batch=16):
    return DataLoader(dataset, global_batch // dist.get_world_size(), sampler=dist.get_sampler(dataset, shuffle=True))


def make_trainer(task, algorithms, optimizer=decoupled_adamw, **options):
    warnings.simplefilter("ignore")
    logging.getLogger("speed_strategy").setLevel(logging.ERROR)
    defaults = {
        "max_duration": "10ba", "schedulers": CosineAnnealingWithWarmupScheduler("2ba", "20ba"), "seed": 5,
        "device": "cpu", "progress_bar": False, "loggers": InMemoryLogger(), "run_name": "run",
    }  # fmt: skip
    if "train_dataloader" not in options:
        defaults["train_dataloader"] = loader(task.dataset())
    return composer.Trainer(model=task, algorithms=algorithms, optimizers=optimizer(task), **defaults | options)


def logged(trainer, *prefixes):
    (logger,) = (c for c in trainer.state.callbacks if isinstance(c, InMemoryLogger))
    return {k: [float(v) for _, v in values] for k, values in logger.data.items() if k.startswith(prefixes)}


def outcome(trainer):
    state = trainer.state
    optimizer = getattr(state.optimizers[0], "base_optimizer", state.optimizers[0])
    params = list(state.model.parameters())
    return {
        "weights": state.model.state_dict(),
        "optimizer": [{k: v for k, v in optimizer.state.get(p, {}).items() if v is not None} for p in params],
        "logged": logged(trainer, "loss", "metrics", "l2_norm", "lr-"),
    }


def fit(task, algorithms, **options):
    trainer = make_trainer(task, algorithms, **options)
    trainer.fit()
    return trainer


def assert_matches_ddp(configs, make_task=Task, others=list, tolerance=1e-5, options=dict, last=False, **fixed):
    """`others` makes the rest of the algorithms, and `options` the arguments that no two Trainers may share.

    `Speed` comes before the others in one fit and after them in the next. `last` starts with the latter.
    """

    def train(algorithms):
        # An epoch has six batches.
        return outcome(fit(make_task(), algorithms, **{"max_duration": "7ba"} | options() | fixed))

    expected = train(others())
    for index, config in enumerate([configs] if isinstance(configs, str) else configs, last):
        ours = speed(config) if isinstance(config, str) else config
        algorithms = [*others(), ours] if index % 2 else [ours, *others()]
        try:
            assert_close(train(algorithms), expected, tolerance)
        except AssertionError as error:
            raise AssertionError(f"{config}: {error}") from error


class MixedPrecisionCPU(Device):
    """Composer keeps mixed precision for GPUs. This gives the CPU its autocast and scaler, in this process for good.

    On live ranks that does no harm: a fit in fp32 runs as before, and one in 16 bits makes a device of its own.
    """

    dist_backend, name, _device = "gloo", "cpu", torch.device("cpu")

    def __init__(self, initial_scale=2.0**16):
        class GradScaler(torch.amp.GradScaler):
            __qualname__ = "GradScaler"

            def __init__(self):
                super().__init__("cpu", init_scale=initial_scale, growth_interval=3)

        def autocast(precision, *_, **__):
            dtype = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}.get(precision.value)
            return torch.autocast("cpu", dtype) if dtype else nullcontext()

        vars(composer.trainer.trainer).update(get_precision_context=autocast, GradScaler=GradScaler)

    def module_to_device(self, module):
        return module

    def tensor_to_device(self, tensor):
        return tensor
