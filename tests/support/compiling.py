"""Models that are compiled in several ways, and a task that watches what that does to their weights."""

import weakref
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from speed_strategy import SpeedStrategy
from speed_strategy.zero.params.split_parameter import SplitParameter
from support.fitting import Task, assert_close, fit, oracle, speed, stage_3

LAYERS = 4
FP32, BF16 = "32-true", "bf16-mixed"
stage_1 = partial(speed, "speed_stage_1", min_sharded_size=40)
stage_2 = partial(speed, "speed_stage_2", min_sharded_size=40)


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
        # With a bound method on the stack at a graph break, torch 2.7 itself compiles again in every step.
        hidden = self.hidden(self.embedding(tokens))
        return self.loss(hidden, tokens)


def without_ties(model):
    """DDP's casts round a tie in another way than we do. Weights that start in 16 bits leave none in the first step."""
    return lambda: model().bfloat16().float()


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


def compiled_forwards(task, **options):
    for block in blocks_of(task.model):
        block.forward = torch.compile(block.forward, **options)
    return task


def one_block(task, **options):
    blocks = blocks_of(task.model)
    blocks[1] = torch.compile(blocks[1], **options)
    return task


def in_place_model(task, **options):
    task.model.compile(**options)
    return task


def wrapped_model(task, **options):
    task.model = torch.compile(task.model, **options)
    return task


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


def take_cache_counts():
    """The hits and misses in inductor's cache since the last call."""
    return [counters["inductor"].pop(f"fxgraph_cache_{kind}", 0) for kind in ("hit", "miss")]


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


def compare(compile, model=Tower, strategy=stage_3, precision=BF16, task=Watched, tolerance=1e-5, trainer=None, **how):
    """Returns the compiled task and the eager one. In 16 bits, DDP's casts round ties in another way than we do."""
    options = {"precision": precision, "max_steps": 3} | (trainer or {})
    eager = fit(task(model), strategy(fuse=False), **options)
    expected = fit(task(model), oracle(), **options) if precision == FP32 else eager
    compiled = compile(task(model), **{"backend": "aot_eager", "fullgraph": True} | how)
    fit(compiled, strategy(fuse=False), **options)
    assert_close(results(getattr(compiled, "_orig_mod", compiled)), results(expected), tolerance)
    return compiled, eager


def check(*args, graphs=1, **kwargs):
    compiled, eager = compare(*args, **kwargs)
    assert len(compiled.guarded) == len(eager.guarded)
    assert not compiled.ordinary
    assert compiled.most_gathered <= eager.most_gathered
    assert set(compiled.graphs) == {graphs or compiled.graphs[0]} != {0}
