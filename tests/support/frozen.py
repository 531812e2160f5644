"""Tasks with frozen weights, which note in each step which of them are held in 16 bits."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from speed_strategy.zero.params.split_parameter import SplitParameter
from support.fitting import Task

MIXED = {"precision": "bf16-mixed"}


def held_in_16_bits(model):
    split = {name: param._split for name, param in model.named_parameters() if isinstance(param, SplitParameter)}
    return [name for name, each in split.items() if each.half.itemsize == 2]


class Base(nn.Module):
    """All that is trained stays in fp32. The embedding is the head too."""

    def __init__(self, saved_in):
        super().__init__()
        self.embedding = nn.Embedding(11, 16)
        self.blocks = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(2))
        # It lies halfway between two bf16 numbers, so rounding it away from zero would not be autocast's way.
        self.blocks[0].weight.data[0] = 1 + 2**-8
        self.to(saved_in).float().requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(16))

    def batch(self, generator):
        return (torch.randint(11, (8,), generator=generator),)

    def forward(self, ids):
        hidden = self.embedding(ids) * self.gain
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return F.cross_entropy(F.linear(hidden, self.embedding.weight), ids.flip(0))


class Adapted(Task):
    def __init__(self, *args):
        super().__init__(*args)
        self.held = []

    def on_before_backward(self, loss):
        self.held.append(held_in_16_bits(self.model))

    def frozen(self):
        return {name: param.detach().cpu() for name, param in self.named_parameters() if not param.requires_grad}


class Frozen(Adapted):
    def __init__(self, saved_in=torch.float32):
        super().__init__(partial(Base, saved_in))
