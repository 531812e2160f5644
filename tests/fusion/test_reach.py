"""Rotary embeddings, gates and norms that differ from Llama's, and what the report says of those that are left."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.cases import slow_except
from support.families import VOCABULARY, assert_close, build, gradients, padded_batch, train_once, twins
from torch import nn
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from speed_strategy import _logging, fuse
from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import fuse_for

WIDTH = 12
_LATENT = {
    "num_key_value_heads": 4, "head_dim": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    "kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 2,
}  # fmt: skip
# Each has another way to rotate. With it are its options, and its calls of the op.
ROTATING = {
    "glm": ({}, 2),
    "deepseek_v3": (_LATENT, 2),
    "deepseek_v2": (_LATENT, 2),
    "gptj": ({"rotary_dim": 4}, 4),
    "gpt_oss": ({"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 16}, 2),
    "nanochat": ({}, 2),
    "phi3": ({"partial_rotary_factor": 0.5}, 2),
    "llama4_text": ({"moe_layers": [], "intermediate_size_mlp": 16}, 2),
}


@pytest.mark.parametrize("family", slow_except(ROTATING, "glm", "deepseek_v3", "deepseek_v2", "gptj", "nanochat"))
def test_rotation_runs_on_the_op(family, calls):
    options, expected = ROTATING[family]
    fused, plain, report = twins(build(family, **options))
    batch = padded_batch()
    assert_close(train_once(fused, batch), train_once(plain, batch))
    assert calls["rotary"] == expected
    assert sum("rotary" in ops for ops in report.fused.values()) == 2


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("family", slow_except(["cohere", "gemma2", "glm", "gpt_neox"], "cohere", "gemma2"))
def test_sixteen_bit_gradients_are_as_near_to_fp32_as_torchs(family, precision, calls):
    exact, batch = build(family, final_logit_softcapping=2.0).eval(), padded_batch()
    fused, plain, _ = twins(copy.deepcopy(exact).to(torch.bfloat16 if "true" in precision else torch.float32))
    train_once(exact, batch)
    errors = []
    for model in (fused, plain):
        with torch.autocast("cpu", enabled="mixed" in precision):
            model(**batch).loss.backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(torch.cat([(ours.grad - true.grad).flatten() for ours, true in pairs]).norm())
    assert errors[0] <= 1.25 * errors[1]
    assert (calls["rotary"], calls["linear_cross_entropy"]) == (2, 1)


def turn(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def rope_of_the_end(x, cos, sin):
    kept = x.shape[-1] - cos.shape[-1]
    return torch.cat([x[..., :kept], turn(x[..., kept:], cos, sin)], -1)


def rope_of_64(x, cos, sin):
    return torch.cat([turn(x[..., :64], cos[..., :64], sin[..., :64]), x[..., 64:]], -1)


class RotatesTheEnd(nn.Module):
    rotates = True

    def forward(self, x, angles):
        if self.rotates and angles is not None:
            # Only a contiguous result can be viewed so.
            return rope_of_the_end(x.transpose(1, 2), sin=angles.sin(), cos=angles.cos()).view(-1)
        return x


class RotatesAFixedWidth(nn.Module):
    def forward(self, x, angles):
        return rope_of_64(x, angles.cos(), angles.sin())


def run_both(fused, plain, *inputs):
    results = []
    for model in (fused, plain):
        torch.manual_seed(1)
        leaves = [each if each is None else each.clone().requires_grad_() for each in inputs]
        output = model(*leaves)
        output.sin().sum().backward()
        results.append([output, [leaf.grad for leaf in leaves if leaf is not None], gradients(model)])
    assert_close(*results)


def test_own_rotation_keeps_its_layout_and_its_angles_gradient(calls):
    fused, plain, report = twins(RotatesTheEnd())
    run_both(fused, plain, torch.randn(2, 5, 3, 10), torch.randn(1, 5, 4))
    assert (calls, report.fused) == ({"rotary": 1}, {"": "rotary"})


def test_rotation_that_the_op_lacks_is_named():
    report = fuse(RotatesAFixedWidth())
    assert not report.fused and "rope_of_64 is none of the rotary embeddings" in report.skipped[""]


def test_layer_whose_settings_leave_out_the_rotation_is_never_listed():
    report = fuse(build("smollm3", no_rope_layers=[1, 0]))
    assert [name for name, ops in report.fused.items() if ops == "rotary"] == ["model.layers.0.self_attn"]
    assert not report.skipped


def test_report_follows_what_the_calls_show():
    fused, plain, report = twins(RotatesTheEnd())
    x = torch.randn(2, 5, 3, 10)
    run_both(fused, plain, x, None)
    assert (report.fused, report.skipped) == ({}, {})
    run_both(fused, plain, x, torch.randn(2, 1, 4))
    assert not report.fused and "arguments that the rotary op doesn't take" in report.skipped[""]
    run_both(fused, plain, x, torch.randn(2, 5, 4))
    assert (report.fused, report.skipped) == ({"": "rotary"}, {})


def test_head_whose_logits_are_read_is_named_and_a_strategy_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr(_logging, "_given", set())
    model, tokens = build("llama"), torch.randint(VOCABULARY, (3, 20))
    report = fuse_for(model, SpeedConfig(), torch.device("cpu"), mixed=False)
    with torch.no_grad():
        model(tokens).logits.sum()
    assert report.fused["lm_head"] == "linear_cross_entropy"
    with caplog.at_level(logging.WARNING, "speed_strategy"):
        for _ in range(3):
            model(tokens).logits.logsumexp(-1)
    reason = "`logsumexp` reads its logits, so they are made in full"
    assert "lm_head" not in report.fused and report.skipped == {"lm_head": reason}
    assert caplog.messages == [f"speed: not fused after all: lm_head: {reason}"]


def test_stacked_experts_that_are_left_are_named():
    report = fuse(build("llama4_text", num_local_experts=2, intermediate_size_mlp=16))
    assert "expert" in report.skipped["model.layers.0.feed_forward.experts"]


def test_t5s_gate(calls):
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    fused, plain, _ = twins(transformers.T5ForConditionalGeneration(config))
    batch = padded_batch()
    assert_close(train_once(fused, batch), train_once(plain, batch))
    assert (calls["geglu"], calls["linear_cross_entropy"]) == (2, 1)


class Irregular(nn.Module):
    """Its subclasses have a default argument, so they aren't traced."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH)
        self.act, self.in_place = nn.SiLU(), nn.ReLU(inplace=True)


class Inline(Irregular):
    def forward(self, x, scale=1):
        first, second = torch.cat([self.gate(x), self.up(x)], -1).chunk(2, -1)
        return self.down(self.act(first) * second + torch.multiply(first, F.silu(second)))


class Nested(Irregular):
    def forward(self, x, scale=1):
        return self.down(self.act(self.gate(x)) * (self.up(x) * F.silu(self.gate(x))))


class Apart(Irregular):
    def forward(self, x, scale=1):
        gate = self.gate(x)
        gate = self.act(gate)
        up = self.in_place(self.up(x))
        return self.down(up * gate)


class Transposed(Irregular):
    def forward(self, x, scale=1):
        hidden = self.act(self.gate(x).transpose(0, 1)) * self.up(x).transpose(0, 1)
        return self.down(hidden.transpose(0, 1).view(-1, 20))


class ReadAgain(Irregular):
    def forward(self, x, scale=1):
        gate = self.act(self.gate(x))
        hidden = gate * self.up(x)
        return self.down(hidden + gate)


class ReadInTheNextRound(Irregular):
    def forward(self, x, scale=1):
        gate = hidden = 0
        for _ in range(2):
            earlier = hidden + gate
            gate = self.act(self.gate(x))
            hidden = gate * self.up(x)
        return self.down(earlier)


class Overwriting(Irregular):
    def forward(self, x, scale=1):
        with torch.no_grad():
            first = self.gate(x)
            gate = self.act(first)
            self.in_place(first)
            hidden = gate * first + self.act(second := self.up(x)) * second.mul_(2)
        return self.down(hidden) + x


class Clamped(Irregular):
    def forward(self, x, scale=1):
        return self.down(self.act(self.gate(x)).clamp(max=1) * self.up(x))


GATES = {Inline: 2, Nested: 2, Apart: 1, Transposed: 0, ReadAgain: 0, ReadInTheNextRound: 0, Overwriting: 0, Clamped: 0}


@pytest.mark.parametrize(("kind", "expected"), GATES.items())
def test_gate_keeps_its_result_and_is_listed_only_if_it_runs(kind, expected, calls):
    fused, plain, report = twins(kind())
    run_both(fused, plain, torch.randn(2, 5, WIDTH))
    assert calls["swiglu"] == expected
    assert (report.fused, "gate" in report.skipped.get("", "")) == (({"": "swiglu"}, False) if expected else ({}, True))


@pytest.mark.parametrize("change", ["hook", "replace"])
def test_activation_that_is_hooked_or_replaced_is_called(change):
    fused, plain, report = twins(Apart())
    for model in (fused, plain):
        if change == "hook":
            model.act.register_forward_hook(lambda module, args, output: output * 2)
        else:
            model.act = nn.Tanh()
    run_both(fused, plain, torch.randn(2, 5, WIDTH))
    assert "hooked or replaced" in report.skipped[""]


class SigmoidGatedNorm(nn.Module):
    def __init__(self, limit=None):
        super().__init__()
        self.weight, self.eps, self.limit = nn.Parameter(torch.ones(WIDTH)), 1e-4, limit

    def forward(self, x, gate):
        normed = F.rms_norm(x.float(), (WIDTH,), 1 + self.weight.float(), self.eps)
        return (normed * (gate.float().sigmoid() if self.limit is None else F.silu(gate.clamp(max=self.limit)))).to(x)


GATED_NORMS = {
    "gate first": lambda: Zamba2RMSNormGated(WIDTH, WIDTH),
    "gate first, in groups": lambda: Zamba2RMSNormGated(WIDTH, 4),
    "gate last": lambda: Qwen3NextRMSNormGated(WIDTH),
    "gate last, in groups": lambda: FalconH1RMSNormGated(WIDTH, n_groups=2),
    "sigmoid": SigmoidGatedNorm,
}


def gated_norm(name):
    module = GATED_NORMS[name]()
    nn.init.normal_(module.weight)
    return module


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", GATED_NORMS)
def test_gated_norm_runs_on_the_ops(name, device, calls):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    fused, plain, report = twins(gated_norm(name).to(device))
    run_both(fused, plain, *torch.randn(2, 2, 5, WIDTH, device=device))
    assert (report.fused, calls["rms_norm"], calls["swiglu"]) == ({"": "gated_rms_norm"}, 1, name != "sigmoid")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", GATED_NORMS)
def test_gated_norm_in_sixteen_bits_is_as_accurate_as_its_own_code(name, dtype):
    fused, plain, _ = twins(gated_norm(name).to(dtype))
    # Their product is too large for fp16.
    x, gate = (torch.randn(2, 4, 50, WIDTH) * 300).to(dtype)
    exact, ours, own = copy.deepcopy(plain).float()(x.float(), gate.float()), fused(x, gate=gate), plain(x, gate)
    assert ours.dtype == own.dtype
    assert (ours - exact).norm() <= 2 * (own - exact).norm()


def test_gated_norm_without_its_gate_or_with_one_that_broadcasts(calls):
    fused, plain, _ = twins(gated_norm("gate first, in groups"))
    run_both(fused, plain, torch.randn(2, 5, WIDTH), torch.randn(WIDTH))
    assert not calls
    run_both(fused, plain, torch.randn(2, 5, WIDTH), None)
    assert calls == {"rms_norm": 1}


def test_norm_with_a_clipped_gate_is_left():
    report = fuse(SigmoidGatedNorm(limit=100))
    assert not report.fused and "several inputs" in report.skipped[""]
