"""A small classification task, and loss pruning as a plain loop that checks what a trainer has done on it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from speed_strategy.data import weighted_mean
from support.curricula import DOCUMENTS, SAMPLES, as_tensor

_RANDOM = torch.Generator().manual_seed(0)
INPUTS = torch.randn(40, 6, generator=_RANDOM)
LABELS = (INPUTS @ torch.randn(6, 3, generator=_RANDOM)).argmax(1)
DATASET = TensorDataset(INPUTS, LABELS)
# With 4 samples a step, there is a whole pass, three of 28 samples, and a whole one in the run's last quarter.
OPTIONS, PASSES, STEPS = {"anneal": 0.25}, (10, 7, 7, 7, 10), 41


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def ids_of(inputs):
    return torch.cdist(inputs.float().cpu(), INPUTS).argmin(1).tolist()


def by_step(*ranks):
    """From each rank's (step, ids) pairs, each step's sorted ids."""
    steps = {}
    for step, ids in (pair for pairs in ranks for pair in pairs):
        steps[step] = sorted(steps.get(step, []) + ids)
    return steps


def replay(steps, passes=PASSES, first_losses=None):
    """The parameters after training on each step's ids. Fails if a pass has left out what it shouldn't."""
    model, steps = network(), list(steps.values())
    optimizer, last = sgd(model), torch.zeros(40) if first_losses is None else first_losses.clone()
    assert len(steps) == sum(passes)
    for length in passes:
        batches, steps, weights = steps[:length], steps[length:], torch.ones(40)
        left_out = set(range(40)).difference(*batches)
        assert len(left_out) == 40 - 4 * length
        if left_out:
            learnt = last.argsort()[: max(int((last < last.mean()).sum()), 24)]
            assert left_out < set(learnt.tolist())
            weights[learnt] = len(learnt) / (len(learnt) - 12)
            weights *= 0.7
        for ids in batches:
            losses = F.cross_entropy(model(INPUTS[ids]), LABELS[ids], reduction="none")
            last[ids] = losses.detach()
            optimizer.zero_grad()
            (losses * weights[ids]).mean().backward()
            optimizer.step()
    return parameters(model)


def with_labels(documents):
    tokens = as_tensor(documents)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens.where(tokens != 0, -100)}


class Bigrams(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(SAMPLES + 1, 4), nn.Linear(4, SAMPLES + 1))

    def losses(self, batch):
        labels = batch["labels"][:, 1:]
        return F.cross_entropy(self(batch["input_ids"][:, :-1]).mT, labels, reduction="none"), labels != -100

    def loss(self, batch):
        return weighted_mean(*self.losses(batch))


def replay_documents(batches):
    """The parameters and each document's last loss, after steps on these (ids, weights), with each document alone."""
    model, last = Bigrams(), torch.zeros(SAMPLES)
    optimizer = sgd(model)
    assert any(weights.max() > 1 for _, weights in batches)
    for ids, weights in batches:
        losses = [model.losses(with_labels([DOCUMENTS[index]]))[0] for index in ids]
        last[ids] = torch.stack([each.detach().mean() for each in losses])
        optimizer.zero_grad()
        total = sum(weight * each.sum() for weight, each in zip(weights.tolist(), losses, strict=True))
        (total / sum(each.numel() for each in losses)).backward()
        optimizer.step()
    return parameters(model), last


def parameters(model):
    return [param.detach().cpu() for param in model.parameters()]
