import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from support.experts import mixture
from support.families import assert_close, gradients, nodes_under, padded_batch, train_once, twins
from torch import nn

from speed_strategy import fuse


def fused_calls(loss):
    return sum(type(node).__name__ == "_ExpertsBackward" for node in nodes_under(loss))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_experts_are_fused_and_train_as_before(family):
    torch.manual_seed(0)
    (model, plain, report), batch = twins(mixture(family)), padded_batch()
    blocks = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    assert blocks and [name for name, op in report.fused.items() if op == "experts"] == blocks
    assert fused_calls(model(**batch).loss) == len(blocks)
    assert_close(train_once(model, batch), train_once(plain, batch))


def test_pefts_adapters_on_experts_are_fused_too():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    config.init_lora_weights = False
    (model, plain, _), batch = twins(peft.get_peft_model(mixture("qwen3_moe"), config)), padded_batch()
    assert fused_calls(model(**batch).loss) == 2
    assert_close(train_once(model, batch), train_once(plain, batch))


class Experts(nn.Module):
    """A user's own, with other names than transformers has."""

    def __init__(self, activation=F.silu, limit=None, identities=False):
        super().__init__()
        self.out, self.into = nn.Parameter(torch.randn(3, 10, 6) / 3), nn.Parameter(torch.randn(3, 12, 10) / 3)
        self.activation, self.limit, self.identities = activation, limit, identities

    def forward(self, tokens, picks, weights):
        output = torch.zeros_like(tokens)
        for expert in range(3 + self.identities):
            rows, places = torch.where(picks == expert)
            result = tokens[rows]
            if expert < 3:
                gate, up = F.linear(result, self.into[expert]).chunk(2, -1)
                gate, up = (gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)) if self.limit else (gate, up)
                result = F.linear(self.activation(gate) * up, self.out[expert])
            output = output.index_add(0, rows, result * weights[rows, places, None])
        return output


def outcome(experts, tokens=9):
    generator = torch.Generator().manual_seed(0)
    inputs, weights = torch.randn(tokens, 10, generator=generator), torch.rand(tokens, 2, generator=generator)
    output = experts(inputs, weights=weights, picks=torch.randint(4, (tokens, 2), generator=generator))
    calls = fused_calls(output)
    output.square().sum().backward()
    return calls, (output, gradients(experts))


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"activation": F.gelu}, None),
        ({"limit": 0.5}, None),
        ({"activation": F.relu}, "not SiLU or GELU"),
        ({"limit": 500.0}, "not SiLU or GELU"),
        ({"activation": nn.Sequential(nn.SiLU(), nn.Dropout(0.01))}, "random numbers"),
        ({"identities": True}, "further experts without weights"),
    ],
)
def test_a_probe_decides_whatever_the_names(options, refusal):
    model, plain, report = twins(Experts(**options).eval())
    calls, result = outcome(model)
    assert (calls, report.fused.get("")) == ((0, None) if refusal else (1, "experts"))
    assert refusal is None or refusal in report.skipped[""]
    assert_close(result, outcome(plain)[1])


@pytest.mark.parametrize("state", ["buffer", "attribute"])
def test_experts_that_keep_state_run_their_own_forward(state):
    class Counting(Experts):
        def forward(self, tokens, picks, weights):
            self.load += picks.flatten().bincount(minlength=4) if state == "buffer" else len(picks)
            return super().forward(tokens, picks, weights)

    model = Counting()
    model.load = nn.Buffer(torch.zeros(4)) if state == "buffer" else 0
    model, plain, report = twins(model)
    assert_close(outcome(model), outcome(plain))
    assert "" in report.skipped and torch.equal(torch.as_tensor(model.load), torch.as_tensor(plain.load))


@pytest.mark.parametrize("change", ["limit", "dropout", "hook", "no tokens", "float64"])
def test_what_the_probe_has_not_seen_runs_the_modules_own_forward(change):
    model = Experts(nn.Sequential(nn.SiLU(), nn.Dropout(0.0)))
    plain, tokens = copy.deepcopy(model), 0 if change == "no tokens" else 9
    assert fuse(model).fused == {"": "experts"}
    for each in model, plain:
        each.limit = 0.1 if change == "limit" else None
        each.activation[1].p = float(change == "dropout")
        if change == "hook":
            each.activation.register_forward_hook(lambda _, __, output: 2 * output)
        if change == "float64":
            each.double().register_forward_pre_hook(lambda _, args: args[0].double())
    (calls, result), (_, expected) = outcome(model, tokens), outcome(plain, tokens)
    assert calls == 0
    assert_close(result, expected)
