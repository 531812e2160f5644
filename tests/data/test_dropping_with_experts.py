"""A balancing loss counts each layer's kept, unpadded tokens."""

import sys

import pytest
import torch
from support.families import assert_close
from support.routing import KEPT, MASK, Routed, tokens

from speed_strategy import fuse
from speed_strategy.config import SpeedConfig
from speed_strategy.data.token_dropping import TokenDropper
from speed_strategy.recipe.data.balancing import Balancing
from speed_strategy.zero import recompute

DEEP = {"num_hidden_layers": 4}
FAMILIES = [
    ("mixtral", DEEP),
    ("qwen3_moe", DEEP | {"mlp_only_layers": [0, 1]}),
    ("gpt_oss", DEEP | {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    *(pytest.param(name, DEEP, marks=pytest.mark.slow) for name in ("olmoe", "phimoe", "granitemoe", "jetmoe")),
]


def dropping(model, **options):
    dropper = TokenDropper(lambda step: KEPT, **options)
    dropper.attach(model, torch.device("cpu"))
    dropper.begin_micro_batch(1)
    return dropper


def assert_same_loss(model, actual, expected):
    assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(loss, model.parameters(), None, True, allow_unused=True) for loss in (actual, expected)
    )
    assert_close(*gradients)


@pytest.mark.parametrize(("family", "options"), FAMILIES)
def test_the_models_own_loss_is_right(family, options):
    model = Routed(family, **options)
    dropping(model)
    outputs, expected = model.run(tokens(), attention_mask=MASK)
    assert_same_loss(model, outputs.aux_loss, expected)


@pytest.mark.parametrize("marked", [True, False], ids=["padding last", "padding at random"])
def test_a_recipes_loss_is_right(marked):
    model = Routed(**DEEP)
    dropper = dropping(model)
    if marked:
        dropper.mark_tokens(MASK)
    outputs, expected = model.run(tokens())
    assert_same_loss(model, Balancing(1, 2).loss(outputs.router_logits, MASK), expected)


@pytest.mark.parametrize("change", ["fused", "checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_it_is_the_same_however_the_model_runs(change):
    plain, changed = (Routed(**DEEP).model for _ in range(2))
    if change == "fused":
        fuse(changed)
    elif change == "checkpointed":
        recompute(changed, SpeedConfig(activation_checkpointing=True))
    else:
        changed.compile(backend="eager")
    results = []
    for model in (plain, changed):
        dropper = dropping(model)
        loss = model(tokens(), MASK, labels=tokens(), use_cache=False, output_router_logits=True).loss
        results.append((loss, torch.autograd.grad(loss, model.parameters())))
        dropper.detach()
    torch.compiler.reset()
    assert_close(*results)


def test_transformers_is_left_as_it_was_and_other_passes_are_unchanged():
    model = Routed(**DEEP).model
    module, inputs = sys.modules[type(model).__module__], {"attention_mask": MASK, "output_router_logits": True}
    function, whole = module.load_balancing_loss_func, model(tokens(), **inputs).aux_loss
    dropper = dropping(model)
    assert model(tokens(), **inputs, use_cache=False).aux_loss != whole
    assert model.eval()(tokens(), **inputs).aux_loss == whole
    dropper.detach()
    assert module.load_balancing_loss_func is function and function.__module__ == module.__name__
