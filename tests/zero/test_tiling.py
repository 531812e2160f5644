import copy
import logging
import random
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.cases import each_once, slow, slow_except
from support.compiling import in_place_blocks, wrapped_model
from support.fitting import BEYOND_STAGE_2, STAGES, assert_close, fit, oracle, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.long_sequences import LongLlama, long_task, offloading_small_tensors
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2CLS, ACT2FN

from speed_strategy import _logging
from speed_strategy._compat import TorchDispatchMode
from speed_strategy.config import SpeedConfig
from speed_strategy.zero import recompute

MODES = STAGES | BEYOND_STAGE_2
CHECKPOINTS = {"none": {}, "ours": {}, "theirs": {"reentrant": False}, "reentrant": {"reentrant": True}}


class Mlp(nn.Module):
    """`between` takes the module and its hidden values."""

    def __init__(self, between=lambda self, hidden: F.gelu(hidden), **children):
        super().__init__()
        self.down, self.up, self.between = nn.Linear(12, 4), nn.Linear(4, 12), between
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, input):
        return self.down(self.between(self, self.up(input)))


def tiled(module, tokens=4, **options):
    model = nn.Sequential(module)
    return recompute(model, SpeedConfig(tile_mlps=tokens, units="0", **options))


def slow_product(axes, *quick):
    return [case if case in quick else slow(*case) for case in product(*axes)]


def gradients(module, input, **options):
    return torch.autograd.grad(module(input).square().sum(), [input, *module.parameters()], **options)


@pytest.mark.parametrize(
    ("mode", "lora", "checkpoints"),
    slow_product(
        [MODES, [False, True], CHECKPOINTS],
        ("speed", False, "none"),
        ("speed_stage_1", True, "theirs"),
        ("speed_stage_2", False, "reentrant"),
        ("stage 3", True, "ours"),
    ),
)
def test_tiles_match_ddp_on_ranks_with_sequences_of_different_lengths(mode, lora, checkpoints):
    def run():
        expected = once(lambda: outcome(fit(long_task(lora=lora), oracle(), max_steps=3)), lora)
        strategy = speed(**MODES[mode], tile_mlps=16, activation_checkpointing=checkpoints == "ours")
        assert_close(outcome(fit(long_task(lora=lora, **CHECKPOINTS[checkpoints]), strategy, max_steps=3)), expected)

    on_live_ranks(2, run)


def by_hand(module, tokens):
    """Tiles without checkpoints or a shared cast, so that plain autograd is the oracle for masks and for rounding."""

    def forward(input, whole=module.forward):
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False):
            return torch.cat([*map(whole, input.flatten(0, 1).split(tokens))]).unflatten(0, input.shape[:2])

    module.forward = forward


def tiled_by_hand(task):
    for name, module in task.named_modules():
        if name.endswith(".mlp") or (".self_attn." in name and hasattr(module, "lora_A")):
            by_hand(module, 16)
    return task


@pytest.mark.parametrize(
    ("mode", "checkpoints"),
    slow_product([["speed", "stage 3"], CHECKPOINTS], ("speed", "reentrant"), ("stage 3", "ours")),
)
def test_backward_uses_the_dropout_masks_of_forward(mode, checkpoints):
    def run():
        task = partial(long_task, lora=True, dropout=0.3)
        expected = once(lambda: outcome(fit(tiled_by_hand(task()), oracle(), max_steps=2)))
        strategy = speed(**MODES[mode], tile_mlps=16, activation_checkpointing=checkpoints == "ours")
        assert_close(outcome(fit(task(**CHECKPOINTS[checkpoints]), strategy, max_steps=2)), expected)

    on_live_ranks(2, run)


@pytest.mark.parametrize("options", [{}, {"param_dtype": "fp32"}, BEYOND_STAGE_2["stage 3"]], ids=str)
def test_the_tiles_gradients_are_summed_in_fp32_under_autocast(options):
    def run():
        # With accumulation, no sum is rounded for sending.
        train = partial(fit, max_steps=1, precision="bf16-mixed", accumulate_grad_batches=2)
        expected = once(lambda: outcome(train(tiled_by_hand(long_task(length=64)), oracle())))
        strategy = speed(**options | {"accumulate_locally": True}, tile_mlps=16, fuse=False)
        assert_close(outcome(train(long_task(length=64), strategy))["gradients"], expected["gradients"])

    on_live_ranks(2, run)


@each_once(precision=["bf16-mixed", "bf16-true"], mode=["speed", "stage 3"], lora=[False, True])
def test_fused_tiles_in_16_bits_differ_from_whole_mlps_by_a_rounding(precision, mode, lora):
    def gradient(**options):
        task = fit(long_task(lora=lora), speed(**MODES[mode], **options), max_steps=1, precision=precision)
        return torch.cat([param.grad.flatten().float() for param in task.parameters() if param.requires_grad])

    def run():
        expected = gradient(activation_checkpointing=True)
        assert (gradient(tile_mlps=16) - expected).norm() < 2**-7 * expected.norm()

    on_live_ranks(2, run)


def test_true_makes_at_most_16_tiles():
    rows = []
    tiled(module := Mlp(lambda self, hidden: rows.append(hidden.shape[-2]) or hidden), tokens=True)
    for length, expected in (4096, [4096]), (5000, [4096, 904]), (2**16 + 1, [8192] * 8 + [1]):
        rows.clear()
        module(torch.zeros(length, 4))
        assert rows == expected


def test_the_gradients_of_16_bit_parameters_are_summed_in_fp32():
    module, row = Mlp().bfloat16(), torch.randn(1, 4, dtype=torch.bfloat16, requires_grad=True)
    expected = [512 * grad for grad in gradients(module, row)[1:]]
    tiled(module, tokens=1)
    # In bf16, a sum of equal terms stops growing at 256 of them.
    assert_close(list(gradients(module, row.expand(512, 4))[1:]), expected)


@pytest.mark.parametrize("shape", [(3, 5, 4), (15, 4)])
def test_second_derivatives_and_a_second_pass_match(shape):
    def results(module):
        penalty = sum(grad.square().sum() for grad in gradients(module, input, create_graph=True))
        return [torch.autograd.grad(penalty, [*module.parameters()], retain_graph=True) for _ in range(2)]

    module, input = Mlp().double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = results(module)
    tiled(module, activation_checkpointing=True)
    assert_close(results(module), expected)


@pytest.mark.parametrize("options", [{"tile_mlps": 4}, {"activation_checkpointing": True}], ids=str)
def test_a_repeat_uses_the_weights_that_functional_call_has_given(options):
    def results():
        doubled = {name: 2 * param for name, param in model.named_parameters()}
        loss = torch.func.functional_call(model, doubled, input).square().sum()
        return torch.autograd.grad(loss, [*model.parameters()])

    model, input = nn.Sequential(Mlp()).double(), torch.randn(3, 5, 4, dtype=torch.float64)
    expected = results()
    recompute(model, SpeedConfig(units="0", **options))
    assert_close(results(), expected)


@pytest.mark.parametrize("compile", [in_place_blocks, slow(wrapped_model)])
def test_compiled_blocks_match_with_tiles_and_are_offloaded(compile, tmp_path):
    expected = fit(long_task(layers=2), oracle(), max_steps=1)
    options = {"activation_checkpointing": True, "tile_mlps": 16, "offload_activations": True, "nvme_path": tmp_path}
    with offloading_small_tensors() as fetched:
        actual = fit(compile(long_task(layers=2), backend="eager"), speed(**options), max_steps=1)
    assert_close([*actual.parameters()], [*expected.parameters()])
    assert len(fetched) == 2


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = self.most_rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and 96 in (*args[0].shape, *args[1].shape):
            self.work += args[0].numel() * args[1].shape[1]
            self.most_rows = max(self.most_rows, args[0].numel() // 96)
        return func(*args, **kwargs or {})


def test_in_a_checkpointed_block_tiles_add_no_products_of_the_mlp():
    def count(**options):
        recompute(model := LongLlama(length=64), SpeedConfig(activation_checkpointing=True, **options))
        with Products() as products:
            model(*model.batch(torch.Generator())).backward()
        return products

    whole, in_tiles = count(), count(tile_mlps=16)
    assert (in_tiles.work, in_tiles.most_rows, whole.most_rows) == (whole.work, 16, 128)


@pytest.mark.parametrize("name", slow_except([*ACT2CLS], "silu", "gelu", "gelu_new", "relu2"))
def test_the_probe_accepts_the_activations_of_transformers(name):
    assert tiled(Mlp(lambda self, hidden: self.drop(self.act(hidden)), act=ACT2FN[name], drop=nn.Dropout()))


def balancing(self, hidden):
    self.loss = hidden.square()
    return hidden


def with_gradient_hook(self, hidden):
    hidden.register_hook(lambda grad: grad / grad.norm())
    return hidden


MIXING = {
    "a batch norm": lambda self, hidden: self.norm(hidden.flatten(0, -2)).view_as(hidden),
    "a mean behind a gate of zero": lambda self, hidden: hidden + self.gate * hidden.mean(-2, keepdim=True),
    "a softmax over tokens": lambda self, hidden: hidden.softmax(-2),
    "a shift": lambda self, hidden: hidden.roll(1, -2),
    "a running sum": lambda self, hidden: hidden.cumsum(0),
    "positions": lambda self, hidden: hidden + torch.arange(hidden.shape[-2], device=hidden.device)[:, None],
    "the length": lambda self, hidden: hidden / hidden.shape[-2],
    "a mask for all tokens": lambda self, hidden: hidden * F.dropout(self.gate),
    "Python's random numbers": lambda self, hidden: hidden if random.random() < 1 else 0 * hidden,
    "a counter": lambda self, hidden: hidden + 0 * self.norm.num_batches_tracked.add_(1),
    "a mean in evaluation": lambda self, hidden: hidden if self.training else hidden - hidden.mean(),
    "a loss that it keeps": balancing,
    "a hook on a gradient": with_gradient_hook,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_module_that_is_not_tokenwise_is_refused_and_left_as_it_was(name):
    module = Mlp(MIXING[name], norm=nn.BatchNorm1d(12), gate=nn.Parameter(torch.zeros(12)))
    before = copy.deepcopy(module.state_dict()), set(vars(module)), random.getstate(), torch.get_rng_state()
    with pytest.raises(ValueError, match=r"found no MLP.*Mlp is none, since (?!it raised)"):
        tiled(module)
    assert (set(vars(module)), random.getstate()) == before[1:3]
    assert_close((module.state_dict(), torch.get_rng_state()), before[::3])


@pytest.mark.parametrize("change", ["hook", "layer", "setting", "counting"])
def test_a_module_that_is_hooked_or_changed_later_takes_all_tokens_and_says_so(change, caplog, monkeypatch):
    monkeypatch.setattr(_logging, "_given", set())
    module, input = Mlp(lambda self, each: each.cumsum(1) if self.rate else each, rate=0.0), torch.randn(2, 8, 4)
    expected = copy.deepcopy(module)
    tiled(module)
    for each in module, expected:
        if change == "hook":
            each.up.register_forward_hook(lambda _, __, output: output.cumsum(1))
        elif change == "layer":
            each.up = nn.Sequential(each.up, nn.Softmax(1))
        elif change == "setting":
            each.rate = 0.1
    with caplog.at_level(logging.WARNING), FlopCounterMode(display=False) if change == "counting" else torch.no_grad():
        assert_close(module(input), expected(input))
    assert "Mlp takes all its tokens at once" in caplog.text
