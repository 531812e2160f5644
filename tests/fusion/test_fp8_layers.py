"""Which layers `fp8=True` converts, and what they then compute. A CPU runs the references."""

import copy

import pytest
import torch
from support import families
from support.fitting import Task, fit, speed
from support.fp8 import Gated, GatedBlock, small_layers_in_fp8
from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import fp8 as fp8_fusion
from speed_strategy.fusion import fuse_for


@pytest.fixture
def products(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with small_layers_in_fp8() as products:
        yield products


def convert(model, **options):
    return fuse_for(model, SpeedConfig(fp8=True, **options), torch.device("cuda", 0), mixed=False)


def gradient(model, batch):
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    grads = torch.autograd.grad(loss, [param for param in model.parameters() if param.requires_grad])
    return torch.cat([grad.flatten() for grad in grads])


def assert_near(actual, expected):
    """A gradient has passed through about ten products, each of which errs by 4% to 6%."""
    assert 0 < (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("qwen2", 14), ("gpt2", 8), ("gpt_neox", 8)])
@pytest.mark.parametrize("fuse", [True, False])
def test_every_layer_of_the_blocks_runs_in_fp8_until_undone(products, family, layers, fuse):
    heads = {"num_key_value_heads": 4} if layers == 14 else {}
    model, batch = families.build(family, intermediate_size=48, vocab_size=80, **heads), families.padded_batch()
    expected, report = gradient(model, batch), convert(model, fuse=fuse)
    assert f"fp8: {layers} of {layers + 1} linear layers" in report.lines()
    assert list(report.not_fp8.values()) == ["it makes the logits"]
    assert_near(gradient(model, batch), expected)
    assert torch.equal(gradient(copy.deepcopy(model), batch), expected)
    report.undo()
    assert torch.equal(gradient(model, batch), expected)
    assert len(products) == 3 * layers


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(products, reentrant):
    model, batch = families.build("llama", intermediate_size=48, use_cache=False).bfloat16(), families.padded_batch()
    convert(model)
    expected = copy.deepcopy(families.train_once(model, batch)["gradients"])
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(families.train_once(model, batch)["gradients"], expected, rtol=0, atol=0)


def test_lora_has_its_frozen_layers_in_fp8_and_its_adapters_in_16_bits(products):
    peft = pytest.importorskip("peft")
    model, batch = families.build("llama", intermediate_size=48, num_key_value_heads=4), families.padded_batch()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    expected, report = gradient(model, batch), convert(model)
    assert len(report.fp8) == 14 and all(name.endswith("base_layer") for name in report.fp8)
    assert_near(gradient(model, batch), expected)


def test_the_report_says_why_a_layer_stays_in_16_bits(products):
    def layer(outputs=32):
        return nn.Linear(32, outputs)

    moe = nn.ModuleDict({"gate": layer(), "experts": nn.ModuleList([layer()])})
    model = nn.ModuleDict({"moe": moe, "router": layer(), "small": layer(16), "odd": layer(40), "compiled": layer()})
    model["compiled"].compile(backend="eager")
    assert convert(model).lines() == [
        "fp8: 1 of 6 linear layers",
        "not in fp8: moe.gate and 1 more: it routes tokens to experts",
        "not in fp8: small: it has fewer than 32 inputs or outputs",
        "not in fp8: odd: its sizes aren't multiples of 16",
        "not in fp8: compiled: torch.compile runs its own forward",
    ]


def test_few_tokens_and_regions_in_fp32_run_the_layers_own_code(products):
    block = GatedBlock()
    convert(block)
    assert block(torch.randn(20, 32)).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(7, 32)), block(torch.randn(0, 32)), block(torch.randn(32))
        assert not products
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            block(torch.randn(20, 48))
        with torch.inference_mode():
            block(torch.randn(8, 32))
    assert len(products) == 3


def test_a_gated_mlp_is_one_op_unless_a_layer_is_hooked(products, monkeypatch):
    calls, op, block, input = [], fp8_fusion.fp8_gated_mlp, GatedBlock().bfloat16(), torch.randn(20, 32).bfloat16()
    monkeypatch.setattr(fp8_fusion, "fp8_gated_mlp", lambda *arguments: calls.append("op") or op(*arguments))
    convert(block)
    block(input)
    block.up.register_forward_hook(lambda *_: calls.append("hook"))
    block(input)
    assert calls == ["op", "hook"] and len(products) == 6


def test_wrong_hardware_and_precision_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"needs an NVIDIA GPU .* is on cpu\. Remove fp8=True"):
        fit(Task(Gated), speed(fp8=True), precision="bf16-mixed")
    with pytest.raises(ValueError, match='Set precision="bf16-mixed"'):
        SpeedConfig(fp8=True).check_run("cuda", 1, "32-true")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(ValueError, match=r"NVIDIA A100, which has 8\.0\. Remove fp8=True"):
        convert(Gated())
