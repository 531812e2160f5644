"""Draws a model, a strategy and a way to train from one seed, and compares the fit with DDP's."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from speed_strategy import SpeedStrategy
from speed_strategy.ops import FusedLAMB
from support.fitting import Task, assert_matches_ddp

# No small eps, and no update by sign alone: those turn the order of summation into differences above 1e-5.
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, eps=1e-3),
    "Adam": partial(torch.optim.Adam, eps=1e-3),
    "amsgrad": partial(torch.optim.Adam, eps=1e-3, amsgrad=True),
    "SGD": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9, dampening=0.1),
    # With foreach, which is the default on GPUs, torch overwrites the gradients.
    "Nesterov": partial(torch.optim.SGD, momentum=0.8, nesterov=True, foreach=False),
    "Adagrad": partial(torch.optim.Adagrad, eps=1e-2, lr_decay=0.01),
    "RMSprop": partial(torch.optim.RMSprop, eps=0.1, momentum=0.5),
    "NAdam": partial(torch.optim.NAdam, eps=1e-3),
    "Adafactor": partial(torch.optim.Adafactor, eps=(1e-2, 1e-3)),
    "LAMB": partial(FusedLAMB, eps=1e-3),
}
_WIDTHS = (1, 2, 7, 16, 33, 65)
_ROLES = ("plain", "plain", "frozen", "unused", "sometimes", "tied", "twice", "recomputed")


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.words, width = draw.randint(2, 40), draw.choice(_WIDTHS)
        self.roles = draw.choices(_ROLES, k=draw.randint(0, 5))
        self.embedding = nn.Embedding(self.words, width).requires_grad_(draw.random() < 0.8)
        self.blocks = nn.ModuleList()
        for role in self.roles:
            inner = draw.choice(_WIDTHS)
            layers = nn.Linear(width, inner, bias=draw.random() < 0.5), nn.Tanh(), nn.Linear(inner, width)
            block = nn.Sequential(*layers).requires_grad_(role != "frozen")
            if role == "tied" and self.blocks:
                block = nn.Sequential(*draw.choice(self.blocks))
            self.blocks.append(block)
        self.head = nn.Linear(width, self.words)
        if draw.random() < 0.5:
            self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.full(draw.choice([(), (1,), (width,)]), 0.3))

    def batch(self, generator):
        return torch.randint(self.words, (2, 5), generator=generator), torch.rand(5, generator=generator)

    def forward(self, tokens, luck):
        hidden = self.embedding(tokens[0])
        for role, block, chance in zip(self.roles, self.blocks, luck, strict=False):
            for _ in range({"unused": 0, "sometimes": chance < 0.4, "twice": 2}.get(role, 1)):
                hidden = hidden + (
                    checkpoint(block, hidden, use_reentrant=False) if role == "recomputed" else block(hidden)
                )
        return F.cross_entropy(self.head(hidden * self.gain), tokens[1])


def _optimizer(model, name, seed):
    draw, groups = random.Random(seed), [[], []]
    for param in model.parameters():
        # Frozen parameters may be in a group too, and trained ones in none.
        if param is model.gain or draw.random() < 0.9:
            draw.choice(groups).append(param)
    options = {"weight_decay": 0.1}, {"weight_decay": 0.0, "lr": 3e-3}
    return OPTIMIZERS[name]([{"params": g} | o for g, o in zip(groups, options, strict=True) if g], lr=1e-2)


def check_draw(seed, **trainer):
    """Call on every rank. `trainer` has further options for the Trainer."""
    draw = random.Random(seed)
    stage, name = draw.randint(1, 3), draw.choice(list(OPTIMIZERS))
    options = {"stage": stage, "bucket_size": draw.choice([1, 100, 2000, 2**21])}
    options["accumulate_locally"] = stage == 1 or draw.random() < 0.5
    if stage == 3:
        options |= {"min_sharded_size": draw.choice([1, 40]), "keep_gathered": draw.random() < 0.3}
    if draw.random() < 0.2:
        options |= {"offload_optimizer": True, "nvme_path": ".", "offload_parameters": stage == 3}
        if "accelerator" in trainer and seed % 2:
            del options["nvme_path"]
    training = {
        "max_steps": 5,
        "accumulate_grad_batches": draw.randint(1, 3),
        "limit_train_batches": draw.choice([4, 99]),
    }
    algorithm, limit = draw.choice([(None, None), ("norm", 0.2), ("norm", 100.0), ("value", 0.02)])
    training |= {"gradient_clip_algorithm": algorithm, "gradient_clip_val": limit}
    task = partial(Task, partial(Drawn, draw.random()), partial(_optimizer, name=name, seed=draw.random()))
    try:
        assert_matches_ddp(task, SpeedStrategy(**options), **training, **trainer)
    except Exception as error:
        raise AssertionError(f"Draw {seed}: {name}, {options}, {training}") from error
