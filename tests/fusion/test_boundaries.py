"""The add that ends a block runs in the next block's norm, unless something could see the tensor between them."""

import gc
import weakref

import pytest
import torch
from support.families import assert_close, build, gradients, nodes_under, padded_batch, twins
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(12), nn.Linear(12, 12)
        nn.init.normal_(self.norm.weight)

    def forward(self, hidden):
        residual = hidden
        hidden = self.norm(hidden)
        return residual + self.mix(hidden)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.depth, self.seen = nn.ModuleList(Block() for _ in range(4)), 4, []

    def forward(self, hidden):
        for block in self.blocks[: self.depth]:
            hidden = block(hidden)
        return hidden

    def watch(self, hidden):
        hidden.register_hook(self.seen.append)


class Collecting(Stack):
    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
            self.watch(hidden)
        return hidden


class Checkpointing(Stack):
    def forward(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden


def sums_in(tensor):
    return sum(node.name() == "AddBackward0" for node in nodes_under(tensor))


def assert_matches(model, change=lambda model: None, run=Stack.__call__):
    """Returns how many sums the fused model has left to torch."""
    results = []
    for each in twins(model)[:2]:
        input = torch.randn(2, 5, 12, generator=torch.Generator().manual_seed(0)).requires_grad_()
        # The first pass is an ordinary one, so that what it leaves behind can't hide the change.
        each(input)
        change(each)
        output = run(each, input)
        sums = sums_in(output)
        output.sin().sum().backward()
        results.append((sums, (output, input.grad, gradients(each), each.seen)))
    assert_close(results[0][1], results[1][1])
    return results[0][0]


def test_only_the_last_sum_is_left():
    assert assert_matches(Stack()) == 1


@pytest.mark.parametrize("model", [Collecting, Checkpointing])
def test_loop_that_does_more_keeps_its_sums(model):
    assert assert_matches(model()) == 4


def hook_after(model):
    model.blocks[1].register_forward_hook(lambda _, __, output: model.watch(output))


def hook_before(model):
    model.blocks[2].register_forward_pre_hook(lambda _, inputs: model.watch(inputs[0]) or inputs[0].mul_(2))


def backward_hook(model):
    model.blocks[1].register_full_backward_hook(lambda _, __, grads: model.seen.append(grads[0]))


def hook_on_the_norm(model):
    model.blocks[2].norm.register_forward_hook(lambda _, __, output: -output)


def wrap(model):
    own = model.blocks[2].forward
    model.blocks[2].forward = lambda hidden: model.watch(hidden) or own(hidden)


def replace_the_norm(model):
    model.blocks[2].norm = nn.Tanh()


def remove(model):
    del model.blocks[2]


def swap(model):
    model.blocks[1], model.blocks[2] = model.blocks[2], model.blocks[1]


def repeat(model):
    model.blocks[2] = model.blocks[1]


def insert(model):
    model.blocks.insert(2, nn.Identity())
    model.blocks[2].register_forward_hook(lambda _, __, output: model.watch(output))
    model.depth = 5


def insert_in_place(model):
    model.blocks.insert(2, nn.ReLU(inplace=True))
    model.depth = 5


def replace_the_list(model):
    model.blocks = nn.ModuleList([*model.blocks[:2], nn.ReLU(inplace=True), model.blocks[2]])


def stop_early(model):
    model.depth = 2


@pytest.mark.parametrize(
    "change",
    [
        *(hook_after, hook_before, backward_hook, hook_on_the_norm, wrap, replace_the_norm),
        *(remove, swap, repeat, insert, insert_in_place, replace_the_list, stop_early),
    ],
)
def test_changes_after_fusing_are_followed(change):
    assert_matches(Stack(), change)


def test_blocks_that_user_code_calls_keep_their_sums():
    def run(model, hidden):
        for block in model.blocks:
            model.watch(hidden := block(hidden))
        return hidden

    assert assert_matches(Stack(), run=run) == 4


def test_result_of_a_loop_that_stops_early_is_an_ordinary_tensor():
    model, _, _ = twins(Stack())
    model.depth = 2
    assert vars(model(torch.ones(2, 12))) == {}


def test_block_that_is_kept_lets_the_others_go():
    model = twins(Stack())[0]
    kept, others = model.blocks[0], [weakref.ref(each) for each in (model, *model.blocks[1:])]
    del model
    gc.collect()
    assert [other() for other in others] == [None] * 4
    assert kept(torch.ones(2, 12)).shape == (2, 12)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_transformers_hidden_states_have_their_whole_gradients(family):
    fused, plain, _ = twins(build(family, num_hidden_layers=3).eval())
    batch, results = padded_batch(), []
    # Only the last block's, and for GPT-2 that of the positions.
    assert sums_in(fused.base_model(batch["input_ids"]).last_hidden_state) == 1 + (family == "gpt2")
    for model in fused, plain:
        output = model(**batch, output_hidden_states=True)
        results.append((output.hidden_states, torch.autograd.grad(output.loss, output.hidden_states)))
    assert_close(*results)
