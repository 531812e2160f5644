"""Linear layers on weights in 16 bits, several of which become one product or one autograd node."""

import gc
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.families import VOCABULARY, build
from support.fitting import fit, speed
from support.gpus import accelerator, on_live_gpus
from support.kept_layers import Scripted, assert_as_accurate_as_autocast, backward
from support.linear_modules import Gated, Mlp, Projections, Regression, Rotating
from support.live_ranks import on_live_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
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


def writes_biases_after_forward(task, loss, then=backward):
    with torch.no_grad():
        for param in task.model.inner.parameters():
            if param.ndim == 1:
                param.add_(1)
    return then(task, loss)


def hooks_a_weight_after_forward(task, loss):
    weights = [param for param in task.model.inner.parameters() if param.ndim == 2]
    with weights[1].register_hook(lambda grad: -3 * grad):
        task.manual_backward(loss)


@each_module
@pytest.mark.parametrize(
    "script",
    [
        *(penalty, asks_for_the_weights, names_its_inputs, asks_for_the_input_first, twice),
        *(reads_a_weight_after_forward, hooks_a_weight_after_forward, writes_biases_after_forward),
    ],
)
def test_any_kind_of_backward_pass_is_right(module, node, layer, script):
    nodes_of(module, script)


def test_gradient_penalty_sees_the_biases_that_forward_did():
    assert nodes_of(Mlp, partial(writes_biases_after_forward, then=penalty))["_Mlp"] == 1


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


def test_checkpointed_square_layer_is_not_mistaken_for_its_transpose():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))

        def forward(self, hidden):
            return checkpoint(self.layers, hidden.flatten(0, 1), use_reentrant=False)

    nodes_of(Checkpointed, reads_a_weight_after_forward)


def test_heads_of_an_input_without_a_gradient_may_have_a_backward_pass_each():
    class Heads(Projections):
        def mix(self, query, key, value):
            self.loss = key.float().sum()
            return query

    def frozen_stem():
        model = Regression(Heads())
        model.stem.requires_grad_(False)
        return model

    def script(task, loss):
        task.manual_backward(loss)
        task.manual_backward(task.model.inner.loss)

    assert_as_accurate_as_autocast(frozen_stem, script)


def test_projections_with_a_call_on_another_tensor_between_them_stay_apart():
    class Aliased(Projections):
        # It might just as well work in place.
        activation = staticmethod(torch.relu)

        def forward(self, hidden):
            skip = hidden
            query = self.query(hidden) + self.activation(skip)
            key = self.key(hidden)
            return query * key.repeat(1, 1, 2)

    assert "_Projections" not in nodes_of(Aliased)


@each_module
@pytest.mark.parametrize("patched", ["class", "function"])
def test_patch_of_torch_is_followed(module, node, layer, patched):
    kind = type(getattr(module(), layer))
    owner, name = (kind, "forward") if patched == "class" else (nn.functional, "linear")
    own = getattr(owner, name)
    with patch.object(owner, name, lambda *args: own(*args).tanh()):
        assert node not in nodes_of(module)


def test_compiled_layer_is_called():
    def compiled():
        module = Gated()
        module.gate = torch.compile(module.gate, backend="eager")
        return module

    assert "_GatedMlp" not in nodes_of(compiled)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names += [name for name in [op.overloadpacket.__name__] if name.endswith(("mm", "matmul", "linear"))]
        return op(*args, **kwargs or {})


@each_module
def test_strided_batch_takes_plain_products_and_none_for_weights_that_are_left_out(module, node, layer):
    class Strided(Regression):
        def forward(self, input):
            self.hidden = self.stem(input)
            with Products() as self.products:
                return self.inner(self.hidden.transpose(0, 1).contiguous().transpose(0, 1)).transpose(0, 1).sum()

    def script(task, loss):
        with Products() as products:
            torch.autograd.grad(loss, task.model.hidden, retain_graph=True)
        task.manual_backward(loss)
        return task.model.products.names, products.names

    task = fit(
        Scripted(lambda: Strided(module()), script), speed(bucket_size=10**5), precision="bf16-mixed", max_steps=2
    )
    forward, backward = task.seen
    assert task.nodes[node] == 1 and {*forward} <= {"mm", "addmm"} and backward == ["mm"] * len(forward)


@each_module
def test_loss_that_is_kept_lets_go_of_the_weights(module, node, layer):
    kept = []

    def script(task, loss):
        kept.append((loss, weakref.ref(getattr(task.model.inner, layer).weight._split.half)))
        task.manual_backward(loss)

    fit(Scripted(lambda: Regression(module()), script), speed(), precision="bf16-mixed", max_steps=1)
    gc.collect()
    assert kept[0][1]() is None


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
