"""Linear layers on weights in 16 bits, several of which become one product or one autograd node."""

from functools import partial

import pytest
import torch
from support.families import VOCABULARY, build
from support.gpus import accelerator, on_live_gpus
from support.kept_layers import assert_as_accurate_as_autocast, backward
from support.linear_modules import Gated, Mlp, Projections, Regression, Rotating
from support.live_ranks import on_live_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

STAGE_3 = {"stage": 3, "min_sharded_size": 200}


# Each module, the node that it becomes, and one of its layers.
MODULES = {
    "projections": (Projections, "_Projections", "key"),
    "rotating": (Rotating, "_Projections", "key"),
    "gated": (Gated, "_GatedMlp", "up"),
    "mlp": (Mlp, "_Mlp", "first"),
    "transposed": (partial(Mlp, transposed=True), "_Mlp", "second"),
}
each_module = pytest.mark.parametrize(("module", "node", "layer"), MODULES.values(), ids=MODULES)


def nodes_of(module, script=backward, **options):
    return assert_as_accurate_as_autocast(lambda: Regression(module()), script, **options)


@pytest.mark.parametrize(
    ("module", "node"),
    [
        *((module, node) for module, node, _ in MODULES.values()),
        (partial(Projections, bias=True), "_Projections"),
        (partial(Rotating, bias=True), "_Projections"),
        (partial(Gated, activation=nn.GELU), "_GatedMlp"),
        (partial(Mlp, bias=False, activation=nn.SiLU), "_Mlp"),
    ],
)
def test_layers_become_one_node(module, node):
    nodes = nodes_of(module)
    assert (nodes[node], nodes["_Linear"], nodes["UseValue"]) == (1, 1, 0)


def penalty(task, loss):
    (grad,) = torch.autograd.grad(loss, task.model.hidden, create_graph=True)
    task.manual_backward(loss + grad.float().square().sum())
    return grad


def asks_for_the_weights(task, loss):
    task.manual_backward(loss, retain_graph=True)
    return torch.autograd.grad(loss, [*task.model.inner.parameters()])


def names_its_inputs(task, loss):
    task.manual_backward(loss, inputs=[*task.model.inner.parameters()][:1])


def asks_for_the_input_first(task, loss):
    grads = torch.autograd.grad(loss, task.model.hidden, retain_graph=True)
    task.manual_backward(loss)
    return grads


def twice(task, loss):
    task.manual_backward(loss, retain_graph=True)
    task.manual_backward(2 * loss)


def reads_a_weight_after_forward(task, loss):
    """In the last step only, since a weight that is read twice stays in fp32."""
    weights = [param for param in task.model.inner.parameters() if param.ndim == 2]
    task.manual_backward(loss + weights[1].square().sum() if task.global_step else loss)


def hooks_a_weight_after_forward(task, loss):
    weights = [param for param in task.model.inner.parameters() if param.ndim == 2]
    with weights[1].register_hook(lambda grad: -3 * grad):
        task.manual_backward(loss)


@each_module
@pytest.mark.parametrize(
    "script",
    [
        *(penalty, asks_for_the_weights, names_its_inputs, asks_for_the_input_first, twice),
        *(reads_a_weight_after_forward, hooks_a_weight_after_forward),
    ],
)
def test_any_kind_of_backward_pass_is_right(module, node, layer, script):
    nodes_of(module, script)


def hooked(module, layer):
    getattr(module, layer).register_forward_hook(lambda _, __, output: 2 * output)


def hooked_before(module, layer):
    getattr(module, layer).register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))


def frozen(module, layer):
    getattr(module, layer).weight.requires_grad_(False)


def wrapped(module, layer):
    setattr(module, layer, nn.Sequential(getattr(module, layer), nn.Tanh()))


def parametrized(module, layer):
    nn.utils.parametrizations.weight_norm(getattr(module, layer))


def given_a_forward(module, layer):
    own = getattr(module, layer).forward
    getattr(module, layer).forward = lambda input: own(input).neg()


@each_module
@pytest.mark.parametrize("change", [hooked, hooked_before, frozen, wrapped, parametrized, given_a_forward])
def test_layer_that_is_not_an_ordinary_one_is_called(module, node, layer, change):
    def changed():
        change(made := module(), layer)
        return made

    assert node not in nodes_of(changed)


@each_module
def test_layer_that_is_hooked_during_the_fit_is_called(module, node, layer):
    def script(task, loss):
        task.manual_backward(loss)
        hooked(task.model.inner, layer)

    assert node not in nodes_of(module, script)


@pytest.mark.parametrize("base", [Projections, Rotating])
def test_projection_whose_result_is_unused_gets_no_gradient(base):
    class Unused(base):
        def mix(self, query, key, value):
            return query.sum() / 100 + key

    assert nodes_of(Unused)["_Projections"] == 1


@pytest.mark.parametrize("base", [Projections, Rotating])
def test_results_may_be_changed_in_place(base):
    class InPlace(base):
        def mix(self, query, key, value):
            return super().mix(query.mul_(2), key * 1, value.relu_()).add_(1)

    assert nodes_of(InPlace)["_Projections"] == 1


@each_module
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_may_be_read_between_the_passes(module, node, layer, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module()

        def forward(self, hidden):
            return checkpoint(self.inner, hidden, use_reentrant=reentrant)

    nodes_of(Checkpointed, reads_a_weight_after_forward)


@each_module
def test_module_that_runs_twice_gets_both_gradients(module, node, layer):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module()

        def forward(self, hidden):
            return self.inner(hidden) - self.inner(hidden.flip(0)).flip(1) / 2

    assert nodes_of(Twice)[node] == 2


def test_layers_that_share_a_weight_add_their_gradients():
    def shared():
        module = Gated()
        module.up.weight = module.gate.weight
        return module

    assert "_GatedMlp" not in nodes_of(shared)


class LanguageModel(nn.Module):
    def __init__(self, family):
        super().__init__()
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        self.inner = build(family, intermediate_size=64, use_cache=False, **dropouts)

    def batch(self, generator):
        return (torch.randint(VOCABULARY, (3, 12), generator=generator),)

    def forward(self, tokens):
        return 30 * self.inner(tokens, labels=tokens).loss


# The nodes of two blocks. Qwen 3 normalises its queries and keys before it rotates them.
FAMILIES = {
    "llama": {"_Projections": 2, "_GatedMlp": 2},
    "gpt2": {"_Mlp": 2},
    "qwen2": {"_Projections": 2, "_GatedMlp": 2},
    "qwen3": {"_Projections": 2, "_GatedMlp": 2},
    "gemma2": {"_Projections": 2, "_GatedMlp": 2},
    "bert": {"_Projections": 2},
}


def check_family(family, **options):
    nodes = assert_as_accurate_as_autocast(partial(LanguageModel, family), **options)
    assert {name: nodes[name] for name in FAMILIES[family]} == FAMILIES[family]


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models(family):
    check_family(family)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, STAGE_3], ids=["stage 2", "stage 3"])
def test_transformers_models_on_two_ranks(family, options):
    on_live_ranks(2, lambda: check_family(family, **options))


@each_module
@pytest.mark.parametrize("script", [penalty, reads_a_weight_after_forward])
def test_other_backward_passes_at_stage_3(module, node, layer, script):
    options = {"stage": 3, "min_sharded_size": 100, "units": ("model.inner",)}
    assert on_live_ranks(2, lambda: nodes_of(module, script, **options)[node]) == [1, 1]


def test_checkpointed_layers_may_be_read_between_the_passes_at_stage_3():
    options = {"stage": 3, "min_sharded_size": 100, "units": ("model.inner",), "activation_checkpointing": True}
    on_live_ranks(2, lambda: nodes_of(Gated, reads_a_weight_after_forward, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", "one", {}),
        ("gpt2", "nccl", {}),
        ("qwen2", "nccl", STAGE_3),
        ("llama", "one", {"precision": "16-mixed"}),
    ],
)
def test_transformers_models_on_gpus(family, layout, options):
    on_live_gpus(layout, lambda: check_family(family, trainer={"accelerator": accelerator()}, **options))
