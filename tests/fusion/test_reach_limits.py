"""Code that looks like a rotation, a gate or a gated norm, and that a fused op would change."""

import pytest
import torch
import torch.nn.functional as F
from support.families import assert_close, gradients, twins
from support.kept_layers import assert_as_accurate_as_autocast
from support.tiny_models import tiny_model
from torch import nn

from speed_strategy import fuse

CACHE = {}
TABLE = None
SIGN = 1


def assert_alike(fused, plain, *inputs):
    results = []
    for model in (fused, plain):
        output = model(*inputs)
        output.float().sin().sum().backward()
        results.append([output, gradients(model)])
    assert_close(*results)


def turn(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + SIGN * torch.cat([-second, first], -1) * sin[:, None]


def angles_for(x):
    return torch.arange(x.shape[2])[None, :, None] * torch.ones(x.shape[3])


def with_a_global(query, key):
    global TABLE
    TABLE = angles_for(query) if TABLE is None else TABLE
    return turn(query + key, TABLE.cos(), TABLE.sin())


def from_the_cache(x):
    return CACHE.setdefault(x.device, angles_for(x))


def with_a_dict(query, key):
    return turn(query + key, from_the_cache(query).cos(), from_the_cache(query).sin())


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, query, key):
        self.table = angles_for(query) if self.table is None else self.table
        return turn(query + key, self.table.cos(), self.table.sin())


def rope(x, cos, sin):
    return turn(x, cos, sin)


def of_one_dtype(x, cos, sin):
    assert x.dtype == cos.dtype
    return turn(x, cos, sin)


def in_fp32(x, cos, sin):
    return turn(x.float(), cos.float(), sin.float())


def contiguous_rope(query, key, cos, sin):
    return turn(query, cos, sin).contiguous(), turn(key, cos, sin).contiguous()


class WithoutTables(nn.Module):
    def forward(self, query, key):
        return rope(query, key)


class WithTables(nn.Module):
    def forward(self, x, angles):
        return rope(x, angles.cos(), angles.sin())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

    def batch(self, generator):
        return torch.randn(2, 5, 8, generator=generator), *torch.randn(2, 1, 5, 4, generator=generator)

    def forward(self, x, cos, sin):
        x, shape = x.requires_grad_(), (2, 5, -1, 4)
        query = self.q(x).view(shape).transpose(1, 2)
        key = self.k(x).view(shape).transpose(1, 2)
        value = self.v(x).view(shape).transpose(1, 2)
        query, key = contiguous_rope(query, key, cos, sin)
        return (query.view(-1) * key.view(-1) * value.flatten()).float().square().mean()


@pytest.mark.parametrize("function", [with_a_global, with_a_dict, Caching()], ids=["global", "dict", "module"])
def test_no_probe_fills_the_cache_of_a_rotation(function, monkeypatch):
    for name, value in {"rope": function, "TABLE": None, "CACHE": {}}.items():
        monkeypatch.setitem(globals(), name, value)
    model, (query, key) = WithoutTables(), torch.randn(2, 2, 3, 5, 4)
    assert "has state" in fuse(model).skipped[""]
    assert_close(model(query, key), turn(query + key, angles_for(query).cos(), angles_for(query).sin()))


def test_rotation_follows_a_global_that_is_changed(monkeypatch, calls):
    fused, plain, _ = twins(WithTables())
    inputs = torch.randn(2, 3, 5, 4), torch.randn(1, 5, 4)
    for sign in (1, -1):
        monkeypatch.setitem(globals(), "SIGN", sign)
        assert_close(fused(*inputs), plain(*inputs))
    assert calls == {"rotary": 1}


@pytest.mark.parametrize(("function", "expected"), [(of_one_dtype, 2), (in_fp32, 1)])
def test_rotation_keeps_its_rule_for_dtypes(function, expected, monkeypatch, calls):
    monkeypatch.setitem(globals(), "rope", function)
    fused, plain, _ = twins(WithTables())
    for dtype in (torch.float32, torch.bfloat16):
        inputs = torch.randn(2, 3, 5, 4, dtype=dtype), torch.randn(1, 5, 4, dtype=dtype)
        torch.testing.assert_close(fused(*inputs), plain(*inputs), rtol=0, atol=4 * torch.finfo(dtype).eps)
    assert calls == {"rotary": expected}


def test_rotation_with_contiguous_results_is_no_part_of_joined_projections():
    assert assert_as_accurate_as_autocast(Attention)["SpeedRotary"] == 1


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)


class AddsInPlace(Layers):
    def forward(self, x):
        hidden = self.first(x)
        hidden += F.silu(x) * hidden
        return hidden


class Traced(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


class AddsInPlaceOutside(Layers):
    def __init__(self):
        super().__init__()
        self.gate = Traced()

    def forward(self, x):
        hidden = self.first(x)
        return hidden.add_(self.gate(x, hidden))


@pytest.mark.parametrize("kind", [AddsInPlace, AddsInPlaceOutside])
def test_factor_that_torch_doesnt_save_may_be_changed_in_place(kind):
    assert_alike(*twins(kind())[:2], torch.randn(5, 8))


def test_compiled_forward_is_left_to_the_compiler():
    graphs = []

    class Compiled(Layers):
        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
        def forward(self, x):
            return F.silu(self.first(x)) * self.second(x)

    fused, plain, report = twins(nn.Sequential(Compiled(), Compiled()))
    assert_alike(fused, plain, torch.randn(5, 8, requires_grad=True))
    assert (len(graphs), report.fused) == (1, {})


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).relu())


def test_plain_mlps_are_not_reported_as_gates():
    chain = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 6))
    assert not fuse(nn.ModuleList([Deep(), chain])).skipped


class SqueezingNorm(nn.RMSNorm):
    def forward(self, x, gate):
        return super().forward(x * F.silu(gate)).squeeze(1)


def test_gated_norm_that_squeezes_one_token_still_does(calls):
    fused, plain, _ = twins(SqueezingNorm(8, eps=1e-5))
    for shape in ((3, 1, 8), (1, 3, 8)):
        assert_alike(fused, plain, *torch.randn(2, *shape))
    assert calls["rms_norm"] == 1


class DefaultEpsilonNorm(nn.RMSNorm):
    def forward(self, x, gate):
        return super().forward(x) * F.silu(gate)


def test_gated_norm_keeps_torchs_default_epsilon_in_16_bits():
    assert_alike(*twins(DefaultEpsilonNorm(8).bfloat16())[:2], *torch.randn(2, 5, 8).bfloat16() / 100)


def test_a_gate_inside_mambas_scan_is_named_as_left():
    skipped = fuse(tiny_model("mamba")).skipped
    assert [name for name, reason in skipped.items() if "gate" in reason] == [
        f"backbone.layers.{index}.mixer" for index in range(2)
    ]
