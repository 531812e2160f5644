"""Small models whose layers run in fp8, once the sizes at which that pays are lowered."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn

from speed_strategy.fusion import fp8
from speed_strategy.ops.fp8 import linear


@contextmanager
def small_layers_in_fp8():
    """Gives a list that grows with each fp8 product, so that a test can't pass by falling back."""
    products, product = [], linear._product

    def counted(left, *arguments, **options):
        products.append(left.shape)
        return product(left, *arguments, **options)

    with patch.multiple(fp8, FEWEST_FEATURES=32, FEWEST_TOKENS=8), patch.object(linear, "_product", counted):
        yield products


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(32, 48, bias=False) for _ in range(2))
        self.down, self.act = nn.Linear(48, 32, bias=False), nn.SiLU()

    def forward(self, hidden):
        return self.down(self.act(self.gate(hidden)) * self.up(hidden))


class Gated(nn.Module):
    """Five layers that suit fp8, one of them frozen, and two that don't. A pass has 14 products in fp8."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(7, 32), nn.Linear(32, 1)
        self.blocks = nn.ModuleList([nn.Linear(32, 32), GatedBlock(), nn.Linear(32, 32).requires_grad_(False)])

    def batch(self, generator):
        inputs = torch.randn(21, 7, generator=generator)
        return inputs, inputs[:, :1] - inputs[:, 1:2]

    def forward(self, inputs, targets):
        device = self.head.bias.device
        hidden = self.first(inputs.to(device))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return (self.head(hidden) - targets.to(device)).float().square().mean()
