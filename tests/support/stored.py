"""The model and optimizer of the committed checkpoints. Changing them would orphan those files."""

import torch
import torch.nn.functional as F
from torch import nn

from support.fitting import Task


class Tiny(nn.Module):
    """Tied and frozen weights, a buffer, and sizes that no world size divides."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(23, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.hidden = nn.Linear(7, 7)
        self.head = nn.Linear(7, 23)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.arange(7) / 8)

    def batch(self, generator):
        return (torch.randint(23, (5,), generator=generator),)

    def forward(self, tokens):
        features = self.frozen(self.embedding(tokens)).tanh()
        hidden = self.hidden(features + self.offset.to(features.dtype))
        return F.cross_entropy(self.head(hidden).float(), (tokens + 1) % 23)


def two_groups(model):
    """The frozen weights are in the groups too."""
    matrices = [param for param in model.parameters() if param.ndim > 1]
    rest = [param for param in model.parameters() if param.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0, "lr": 5e-3}]
    return torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-4)


class TinyTask(Task):
    """Starts from values that no random generator's version changes."""

    def __init__(self):
        super().__init__(Tiny, two_groups)
        for index, param in enumerate(self.parameters()):
            param.data = ((torch.arange(param.numel()) * (7 + 2 * index) % 17 - 8) / 16).view(param.shape)
