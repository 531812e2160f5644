"""What `fuse` takes and leaves among hand-written modules, and what it does to the model."""

import copy
import inspect
import pickle
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support import torchscript
from support.families import assert_close, build, gradients, padded_batch, train_once, twins
from torch import nn

from speed_strategy import fuse
from speed_strategy.fusion import norms, sizes

WIDTH = 12


def norm_like(formula):
    """`formula` gets the module, its input, and that input's mean square."""

    class MyNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.eps, self.log = nn.Parameter(torch.randn(WIDTH)), 1e-5, []

        def forward(self, x):
            return formula(self, x, x.square().mean(-1, keepdim=True))

    return MyNorm()


def run_both(fused, plain, *shape):
    inputs = torch.randn(*shape or (2, 5, WIDTH)) * 3
    results = []
    for model in (fused, plain):
        torch.manual_seed(1)
        leaf = inputs.clone().requires_grad_()
        output = model(leaf)
        output.sin().sum().backward()
        results.append([output, leaf.grad, gradients(model)])
    assert_close(*results)


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: nn.LayerNorm(WIDTH), "layer_norm"),
        (lambda: nn.LayerNorm(WIDTH, bias=False, eps=1e-12), "layer_norm"),
        (lambda: nn.LayerNorm(WIDTH, elementwise_affine=False), "layer_norm"),
        (lambda: nn.RMSNorm(WIDTH), "rms_norm"),
        (lambda: nn.RMSNorm(WIDTH, 1e-3, elementwise_affine=False), "rms_norm"),
        (lambda: norm_like(lambda m, x, square: m.scale * x / (square + m.eps).sqrt()), "rms_norm"),
        (lambda: norm_like(lambda m, x, square: (1 + m.scale) * x * (square + m.eps).rsqrt()), "rms_norm"),
    ],
)
def test_norm_is_fused(make, op, calls):
    fused, plain, report = twins(make())
    run_both(fused, plain)
    assert (report.fused, calls) == ({"": op}, {op: 1})


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda m, x, square: m.scale * x / (square.sqrt() + m.eps), "neither RMSNorm nor LayerNorm"),
        (lambda m, x, square: m.scale * x * (square + 2 * m.eps).rsqrt(), "neither"),
        (lambda m, x, square: m.scale * x * (square.detach() + m.eps).rsqrt(), "neither"),
        (lambda m, x, square: m.scale * x.clamp(-500, 500) * (square + m.eps).rsqrt(), "neither"),
        (lambda m, x, square: m.scale * x * (square + m.eps).rsqrt() * (1 if m.training else 2), "neither"),
        (lambda m, x, square: m.scale * x * (square + m.eps).rsqrt() * (2 if x.ndim == 4 else 1), "neither"),
        (lambda m, x, square: F.dropout(m.scale * x * (square + m.eps).rsqrt(), 1e-9), "random numbers"),
        (lambda m, x, square: m.log.append(1) or m.scale * x * (square + m.eps).rsqrt(), "changes its attributes"),
        (lambda m, x, square: x.view(2, 5, WIDTH) * m.scale, "raised RuntimeError"),
    ],
)
def test_norm_that_differs_is_left_with_a_reason(formula, reason):
    module = norm_like(formula)
    state = torch.get_rng_state()
    report = fuse(module)
    assert report.fused == {}
    assert reason in report.skipped[""]
    assert f"not fused: the model: {report.skipped['']}" in str(report)
    assert module.log == [] and module.scale.grad is None and torch.equal(state, torch.get_rng_state())


def test_small_inputs_are_left_to_torch(calls, monkeypatch):
    monkeypatch.setattr(sizes, "WITHOUT_GRAD", 100)
    monkeypatch.setattr(sizes, "AGAINST_ONE_KERNEL", 1000)
    gated, norm = twins(Gated())[0], twins(nn.LayerNorm(WIDTH))[0]
    for rows, mode in product((2, 20, 200), (torch.no_grad, torch.enable_grad)):
        with mode():
            norm(gated(torch.ones(rows, WIDTH)))
    assert calls == {"geglu": 5, "layer_norm": 2}


def test_norm_over_two_dimensions_is_left():
    assert "last dimension alone" in fuse(nn.LayerNorm((3, 4))).skipped[""]


def test_changes_after_fusing_take_effect():
    fused, plain, _ = twins(nn.LayerNorm(WIDTH))
    for model in (fused, plain):
        model.eps = 0.5
    run_both(fused, plain)
    fused, plain, _ = twins(nn.LayerNorm(WIDTH))
    for model in (fused, plain):
        model.bias = None
    run_both(fused, plain)


@pytest.mark.parametrize("shape", [(WIDTH,), (0, WIDTH), (1, 2, 1, 3, WIDTH)])
def test_unusual_shapes(shape):
    run_both(*twins(nn.LayerNorm(WIDTH))[:2], *shape)


def test_wrong_width_gives_torchs_error():
    module = twins(nn.LayerNorm(WIDTH))[0]
    with pytest.raises(RuntimeError, match="normalized_shape"):
        module(torch.ones(2, WIDTH + 1))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act, self.norm, self.p = nn.GELU("tanh"), nn.LayerNorm(WIDTH), 0.0

    def forward(self, x):
        return F.dropout(self.w2(self.act(self.w1(x)) * self.w3(x)), self.p, self.training)


class Functional(Gated):
    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(self.w1(x)))


class PreNorm(Gated):
    def forward(self, x):
        x = x + self.w1(x)
        return x + self.w2(F.gelu(self.w3(self.norm(x))))


class Branching(Gated):
    def forward(self, x):
        hidden = self.act(self.w1(x)) * self.w3(x)
        return hidden * 2 if self.training else hidden


class Recording(Gated):
    def forward(self, x):
        self.last = self.act(self.w1(x)) * self.w3(x)
        return self.last


class InPlace(Gated):
    def forward(self, x):
        hidden = alias = self.act(self.w1(x)) * self.w3(x)
        hidden += 1
        return alias


class Broadcasting(Gated):
    def forward(self, x):
        return self.act(self.w1(x)) * self.w3(x).mean(0)


class Reusing(Gated):
    def forward(self, x):
        active = F.silu(self.w1(x))
        return active * self.w3(x) + active


class Noisy(Gated):
    def forward(self, x):
        return self.act(self.w1(x)) * self.w3(x) * torch.rand(()).item()


@pytest.mark.parametrize(
    ("kind", "expected_calls"),
    [
        (Gated, {"geglu": 1}),
        (Functional, {"swiglu": 1}),
        (PreNorm, {"layer_norm": 1, "bias_gelu": 1}),
        *((kind, {"geglu": 1}) for kind in (Branching, Recording, InPlace, Noisy)),
        *((kind, {}) for kind in (Broadcasting, Reusing)),
    ],
)
def test_block_keeps_its_result(kind, expected_calls, calls):
    fused, plain, report = twins(kind())
    fused.p = plain.p = 0.5
    run_both(fused, plain)
    assert calls == expected_calls
    assert kind is not PreNorm or report.fused[""] == "bias_gelu and add + layer_norm"


@pytest.mark.parametrize(("kind", "child"), [(Gated, "act"), (Gated, "w1"), (PreNorm, "norm"), (PreNorm, "w3")])
@pytest.mark.parametrize("change", ["hook", "replace"])
def test_child_that_is_hooked_or_replaced_after_fusing_is_called(kind, child, change):
    fused, plain, _ = twins(kind())
    for model in (fused, plain):
        if change == "hook":
            getattr(model, child).register_forward_hook(lambda module, args, output: output * 2)
        else:
            setattr(model, child, nn.Tanh())
    run_both(fused, plain)


def test_fusing_runs_no_parametrization():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    model.parametrizations.weight.original.data.normal_()
    before = copy.deepcopy(model.state_dict())
    fuse(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_child_is_left():
    model = OnlyMultiplies()
    model.w1 = torchscript.script(nn.LayerNorm(WIDTH))
    assert list(fuse(model).fused) == ["norm"]


def test_clipped_gelu_is_left():
    class ClippedGELU(nn.Module):
        def forward(self, x):
            return F.gelu(x).clamp(-10, 10)

    assert "neither SiLU nor GELU" in fuse(ClippedGELU()).skipped[""]


class Reads(Gated):
    def forward(self, x, also=False):
        hidden = self.norm(x)
        out = self.w1(hidden) + self.w2(input=hidden).view(hidden.shape)
        return out + hidden if also else out


class OnlyMultiplies(Gated):
    def forward(self, x):
        hidden = self.norm(x)
        return self.w1(hidden) + self.w2(input=hidden).view(hidden.shape)


class InFullPrecision(Gated):
    def forward(self, x):
        hidden = self.norm(x)
        with torch.autocast("cpu", enabled=False):
            return self.w1(hidden)


@pytest.mark.parametrize(
    ("kind", "dtype"), [(Reads, torch.float32), (InFullPrecision, torch.float32), (OnlyMultiplies, torch.bfloat16)]
)
def test_norm_writes_sixteen_bits_only_if_linear_layers_are_its_only_readers(kind, dtype, monkeypatch):
    fused, plain, _ = twins(kind())
    inputs, written, op = torch.randn(4, WIDTH), [], norms.unchecked_norm
    monkeypatch.setattr(norms, "unchecked_norm", lambda *args: written.append((made := op(*args))[0].dtype) or made)
    with torch.autocast("cpu"):
        assert_close(fused(inputs), plain(inputs))
        fused.norm(inputs)
        fused.w1.register_forward_pre_hook(lambda *_: None)
        fused(inputs)
    assert written == [dtype, torch.float32, torch.float32]


def test_text_made_in_a_forward_is_not_frozen():
    class Labelled(Gated):
        def forward(self, x):
            return f"{self.p}", self.act(self.w1(x)) * self.w3(x)

    assert twins(Labelled())[0](torch.ones(2, WIDTH))[0] == "0.0"


def test_transposed_input_gives_the_strides_of_the_modules_own_output():
    fused, plain, _ = twins(nn.LayerNorm(WIDTH))
    inputs = torch.randn(3, WIDTH, 5).transpose(1, 2)
    assert fused(inputs).stride() == plain(inputs).stride()


def attributes(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_copies_pickles_and_undo_give_the_plain_model(family, calls):
    model, batch = build(family), padded_batch()
    before, keys, parameters = attributes(model), list(model.state_dict()), list(model.parameters())
    signatures = [inspect.signature(module.forward) for module in model.modules()]
    report = fuse(model)
    assert list(model.state_dict()) == keys and all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [inspect.signature(module.forward) for module in model.modules()] == signatures
    assert b"speed_strategy" not in pickle.dumps(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    train_once(build(family), batch)

    again = fuse(model)
    again.undo()
    assert again.fused == report.fused and attributes(model) != before
    report.undo()
    for plain in (*copies, model):
        assert attributes(plain) == before
        train_once(plain, batch)
    assert calls == {}


def test_a_forward_that_other_code_has_replaced_is_left():
    module = nn.LayerNorm(WIDTH)
    module.forward = torch.tanh
    assert "replaced its forward" in fuse(module).skipped[""]
    assert module.forward is torch.tanh


def test_later_patches_of_a_library_take_effect(monkeypatch):
    from transformers.models.llama import modeling_llama

    fused, plain, _ = twins(build("llama", attn_implementation="eager"))
    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda *a, **k: eager(*a, **k | {"scaling": 1}))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    batch = padded_batch()
    assert_close(train_once(fused, batch), train_once(plain, batch))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_fusing_works_in_any_mode(context):
    expected = fuse(build("llama")).fused
    with context():
        assert fuse(build("llama")).fused == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_exported_and_scripted_graphs_are_plain_torch():
    fused, plain, _ = twins(PreNorm())
    inputs = torch.randn(3, WIDTH)
    exported = torch.export.export(fused, (inputs,), strict=False).module()
    for program in (exported, torchscript.trace(fused, inputs)):
        assert "speed_strategy" not in str(getattr(program, "inlined_graph", program.graph))
        assert_close(program(inputs), plain(inputs))
    assert_close(torchscript.script(fused)(inputs), plain(inputs))


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module, but got dict"):
        fuse({})
