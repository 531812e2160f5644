"""Models that are compiled in several ways, and a task that watches what that does to their weights."""

import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from speed_strategy import SpeedStrategy
from speed_strategy.zero.params.split_parameter import SplitParameter
from support.fitting import Task

LAYERS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 24), nn.Linear(24, 12, bias=False)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Tower(nn.Module):
    """Its head is tied to its embedding."""

    block = Block

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(47, 12)
        self.blocks = nn.ModuleList(self.block() for _ in range(LAYERS))
        self.lm_head = nn.Linear(12, 47, bias=False)
        self.lm_head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.3)

    def batch(self, generator):
        return (torch.randint(47, (3, 7), generator=generator),)

    def hidden(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def loss(self, hidden, tokens):
        return F.cross_entropy(self.lm_head(hidden).flatten(0, 1), tokens.flip(1).flatten())

    def forward(self, tokens):
        return self.loss(self.hidden(self.embedding(tokens)), tokens)


def blocks_of(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def in_place_blocks(task, **options):
    for block in blocks_of(task.model):
        block.compile(**options)
    return task


def wrapped_blocks(task, **options):
    blocks = blocks_of(task.model)
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, **options)
    return task


def in_place_model(task, **options):
    task.model.compile(**options)
    return task


def wrapped_model(task, **options):
    task.model = torch.compile(task.model, **options)
    return task


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


class Watched(Task):
    """Records the graphs so far at each step, the weights that have been ordinary, and the most gathered buckets."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        torch.compiler.reset()
        self.before, self.graphs, self.ordinary, self.most_gathered = graphs_compiled(), [], set(), 0

    def on_train_start(self):
        if not isinstance(self.trainer.strategy, SpeedStrategy):
            return
        partition = self.trainer.strategy.runtime.engine.partition
        self.guarded = {name: param for name, param in self.named_parameters() if isinstance(param, SplitParameter)}
        if partition.gatherer is not None:
            fetcher, buffers = partition.gatherer.fetcher, []
            finish = fetcher.finish

            def logged_finish(fetch):
                arrival = finish(fetch)
                buffers.append(weakref.ref(arrival.tensor.untyped_storage()))
                self.most_gathered = max(self.most_gathered, sum(buffer() is not None for buffer in buffers))
                return arrival

            fetcher.finish = logged_finish

    def on_before_backward(self, loss):
        guarded = getattr(self, "guarded", {})
        self.ordinary |= {name for name, param in guarded.items() if not isinstance(param, SplitParameter)}

    def on_train_batch_end(self, *_):
        self.graphs.append(graphs_compiled() - self.before)


def results(task):
    weights = {name.replace("_orig_mod.", ""): value for name, value in task.state_dict().items()}
    return weights, task.losses, task.seen
