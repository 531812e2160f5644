"""Modules whose linear layers can be fused. Fusion reads their source, so ranks have to import them."""

from functools import partial

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


class Regression(nn.Module):
    """A stem, so that the layers' input needs a gradient, and then the module under test."""

    def __init__(self, inner, width=16):
        super().__init__()
        self.stem, self.inner, self.width = nn.Linear(width, width), inner, width

    def batch(self, generator):
        return (torch.randn(3, 5, self.width, generator=generator),)

    def forward(self, input):
        self.hidden = self.stem(input)
        return self.inner(self.hidden).float().sub(1).square().mean() * 30


def apply_rotary(query, key, cos, sin):
    def rotate(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

    return rotate(query), rotate(key)


class Projections(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, width, bias) for width in (16, 8, 8))

    def forward(self, hidden):
        query = self.query(hidden)
        key = self.key(hidden).tanh()
        value = self.value(hidden)
        return self.mix(query, key, value)

    def mix(self, query, key, value):
        return query * torch.cat((key, value), -1)


class Rotating(Projections):
    def forward(self, hidden):
        shape, angles = (*hidden.shape[:-1], -1, 4), self.angles(hidden)
        query = self.query(hidden).view(shape).transpose(1, 2)
        key = self.key(hidden).view(shape).transpose(1, 2)
        value = self.value(hidden).view(shape).transpose(1, 2)
        cos, sin = angles
        query, key = apply_rotary(query, key, cos, sin)
        return self.mix(query, key, value)

    def angles(self, hidden):
        angles = torch.arange(5.0, device=hidden.device)[None, :, None] * hidden.new_tensor([1, 0.5, 1, 0.5]).float()
        return angles.cos(), angles.sin()

    def mix(self, query, key, value):
        return query * torch.cat((key, value), 1)


class Gated(nn.Module):
    def __init__(self, bias=False, activation=nn.SiLU):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 24, bias), nn.Linear(16, 24, bias), nn.Linear(24, 16, bias)
        self.activation = activation()

    def forward(self, hidden):
        return self.down(self.activation(self.gate(hidden)) * self.up(hidden))


class Mlp(nn.Module):
    def __init__(self, bias=True, activation=nn.GELU, transposed=False):
        super().__init__()
        layer = (lambda a, b: Conv1D(b, a)) if transposed else partial(nn.Linear, bias=bias)
        self.first, self.activation, self.second = layer(16, 24), activation(), layer(24, 16)
        for param in self.parameters():
            nn.init.normal_(param, std=0.2)

    def forward(self, hidden):
        return self.second(self.activation(self.first(hidden)))
