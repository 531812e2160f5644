"""`ops.attention`, against torch's attention with the mask written out."""

import random
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from ops.accuracy import assert_as_accurate_as_torch, outputs_and_gradients
from ops.cases import BF16, F16, F32
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from speed_strategy.ops import attention
from speed_strategy.ops.native.cpu import Trait
from speed_strategy.ops.products import kernels

each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=["f32", "bf16", "f16"])


def heads(batch=2, count=4, length=150, width=24, dtype=F32, key_heads=None, keys=None, value_width=None):
    """Views of larger tensors that are otherwise NaN, laid out by token as a model's are."""

    def one(count, length, width):
        whole = torch.full((batch, length + 1, count, width + 1), torch.nan, dtype=dtype)
        return whole[:, :length, :, :width].normal_().transpose(1, 2).requires_grad_()

    key_shape = key_heads or count, keys or length
    return [one(count, length, width), one(*key_shape, width), one(*key_shape, value_width or width)]


def written_out(query, key, value, mask=None, *, causal=False, window=None, documents=None, scale=None, dropout=0.0):
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    seen = ((distance >= 0) | (not causal)) & (distance.abs() < (window or 2**30))
    if documents is not None:
        runs = F.pad(documents.diff() != 0, (1, 0)).cumsum(1)
        seen = seen & (runs[:, None, :, None] == runs[:, None, None, :])
    seen = seen.to(query.device)
    if mask is not None:
        wide = torch.promote_types(query.dtype, F32)
        seen = seen & mask if mask.dtype == torch.bool else torch.where(seen, mask.to(wide), -torch.inf)
    seen = seen.expand(*query.shape[:3], key.shape[2])
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    # Zeros make the widths equal, or torch would work in fp32 throughout.
    width, scale = max(query.shape[3], value.shape[3]), query.shape[3] ** -0.5 if scale is None else scale
    padded = (F.pad(each, (0, width - each.shape[3])) for each in (query, key, value))
    return F.scaled_dot_product_attention(*padded, seen, dropout, scale=scale)[..., : value.shape[3]]


def assert_accurate(inputs, **options):
    assert_as_accurate_as_torch(lambda *x: attention(*x, **options), lambda *x: written_out(*x, **options), inputs)


def documents(batch, length):
    """Numbers come back, as in 0, 1, 0, and still start a new document."""
    return (torch.rand(batch, length) < 0.02).cumsum(1) % 2


def padding(*lengths, keys=150):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


OPTIONS = {
    "full": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"causal": True, "window": 40},
    "window on both sides": lambda: {"window": 70, "scale": -0.3},
    "documents": lambda: {"causal": True, "documents": documents(2, 150)},
    "right padding": lambda: {"mask": padding(150, 61)},
    # The first queries see no key at all.
    "left padding": lambda: {"mask": ~padding(3, 130), "causal": True},
    "scattered": lambda: {"mask": (torch.rand(2, 4, 150, 150) < 0.3).mT},
    "bias": lambda: {"mask": torch.randn(4, 150, 150) + 100, "causal": True},
    "hidden queries": lambda: {"mask": padding(150, 20).mT},
}


@each_dtype
@pytest.mark.parametrize("name", OPTIONS)
def test_is_as_accurate_as_torch(each_cpu, kernel_calls, name, dtype):
    assert_accurate(heads(dtype=dtype, key_heads=2), **OPTIONS[name]())
    assert kernel_calls == {"attention_forward": 1, "attention_backward": 1}


@each_dtype
def test_random_shapes(each_cpu, dtype):
    draw = random.Random(0)
    for _ in range(14):
        length, key_heads = draw.choice([1, 2, 63, 64, 65, 129, 200]), draw.randint(1, 2)
        keys, width = draw.choice([length, length, 3, 64, 191]), draw.choice([7, 16, 33, 80, 130])
        inputs = heads(
            2, key_heads * draw.randint(1, 3), length, width, dtype, key_heads, keys, draw.choice([None, 71])
        )
        options = {"causal": draw.random() < 0.5, "window": draw.choice([None, 3, 100])}
        options["documents"] = documents(draw.randint(1, 2), length) if keys == length and draw.random() < 0.5 else None
        options["mask"] = draw.choice([None, torch.rand(length, keys) < 0.7])
        *actual, upstream = outputs_and_gradients(lambda *x, options=options: attention(*x, **options), inputs)
        doubles = [each.double() for each in inputs]
        *exact, _ = outputs_and_gradients(lambda *x, options=options: written_out(*x, **options), doubles, upstream)
        for ours, true in zip(chain(*actual), chain(*exact), strict=True):
            assert (ours - true).norm() <= 4 * torch.finfo(dtype).eps * max(true.norm(), upstream[0].norm())


def test_keys_in_hidden_tiles_are_never_multiplied(each_cpu):
    query, key, value = (each.detach() for each in heads(length=192))
    split = (torch.arange(192) >= 64)[None].long()
    bias = torch.zeros(192).index_fill(0, torch.arange(64), torch.finfo(F32).min)
    for options in ({"documents": split}, {"mask": split.bool()}, {"mask": bias}, {"window": 60}):
        spoilt = [each.index_fill(2, torch.arange(64), torch.nan) for each in (key, value)]
        actual, expected = (attention(query, *each, **options)[:, :, 128:] for each in (spoilt, (key, value)))
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("lowest", [torch.finfo(F32).min, -1e9])
def test_query_whose_keys_all_have_a_huge_bias_averages_them_in_both_passes(each_cpu, lowest):
    inputs, hidden = heads(), padding(3, 100) | torch.ones(150, 150).triu(1).bool()
    bias = torch.zeros(2, 1, 150, 150).masked_fill(hidden, lowest)
    *actual, upstream = outputs_and_gradients(lambda *x: attention(*x, bias), inputs)
    with sdpa_kernel(SDPBackend.MATH):
        *expected, _ = outputs_and_gradients(lambda *x: F.scaled_dot_product_attention(*x, bias), inputs, upstream)
    torch.testing.assert_close(actual, expected)


def test_wide_heads_with_large_scores_are_as_accurate_as_torch(each_cpu):
    assert_accurate([(each * 3).detach().requires_grad_() for each in heads(1, 2, 130, 512)])


def test_fp32_bias_is_not_rounded_when_torch_serves():
    inputs, bias = heads(dtype=BF16), torch.arange(150.0) + 1000
    expected = attention(*(each.double() for each in inputs), bias.double())
    actual = attention(*inputs, bias.requires_grad_())
    assert actual.dtype == BF16 and (actual - expected).norm() < 2**-8 * expected.norm()


def test_huge_scores_stay_finite_and_a_nan_shows_where_it_is_seen(each_cpu):
    query, key, value = (each.detach() for each in heads())
    torch.testing.assert_close(attention(query * 1e12, key * 1e12, value), written_out(query * 1e12, key * 1e12, value))
    key[0, 1, 100, 5] = torch.nan
    expected = torch.zeros(2, 4, 150, dtype=torch.bool)
    expected[0, 1, 100:] = True
    assert torch.equal(attention(query, key, value, causal=True).isnan().any(-1), expected)


@each_dtype
@pytest.mark.parametrize("key_heads", [1, 3])
def test_threads_give_the_same_bits_and_so_do_instruction_sets_in_fp32(use_cpu, dtype, key_heads):
    inputs, first = heads(1, 3, 333, 40, dtype, key_heads), {}
    options, upstream = {"causal": True, "documents": documents(1, 333) // 2}, [torch.randn(1, 3, 333, 40)]
    options["mask"] = torch.randn(333, 333)
    for instruction_set in ("avx2", "avx512"):
        use_cpu(instruction_set)
        in_pairs = dtype == BF16 and Trait.BF16 in kernels.traits()
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results = [*chain(*outputs_and_gradients(lambda *x: attention(*x, **options), inputs, upstream)[:2])]
            assert all(map(torch.equal, results, first.setdefault(in_pairs, results)))


@pytest.mark.parametrize("device", ["reference", "cuda"], indirect=True)
@pytest.mark.parametrize("name", OPTIONS)
def test_without_our_kernels_torch_serves(use_cpu, device, name):
    if device.type == "cpu":
        use_cpu("baseline")
    options = OPTIONS[name]()
    options["mask"] = options["mask"].to(device) if "mask" in options else None
    assert_accurate([each.detach().to(device).requires_grad_() for each in heads(key_heads=2)], **options)


def test_dropout_draws_what_torch_draws():
    inputs, results = heads(), []
    for function in (attention, written_out):
        torch.manual_seed(1)
        results.append(function(*inputs, causal=True, window=30, dropout=0.3))
    torch.testing.assert_close(*results)


def test_bias_gets_its_gradient():
    bias = torch.randn(4, 1, 150, requires_grad=True)
    assert_as_accurate_as_torch(attention, written_out, [*heads(), bias])


def test_autocast_applies_and_float64_stays():
    inputs = heads()
    with torch.autocast("cpu", BF16):
        out = attention(*inputs, causal=True)
        assert attention(*(each.double() for each in inputs)).dtype == torch.float64
    assert torch.equal(out, attention(*(each.bfloat16() for each in inputs), causal=True))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_second_derivatives_checkpointing_compile_and_vmap():
    inputs, options = heads(1, 2, 70, 8, key_heads=1), {"causal": True, "window": 9, "mask": ~padding(2, keys=70)}

    def ours(*each):
        return attention(*each, **options)

    def penalty(function):
        grads = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty(lambda *each: written_out(*each, **options))
    torch.testing.assert_close(penalty(ours), expected, atol=1e-4, rtol=1e-4)
    *expected, upstream = outputs_and_gradients(ours, inputs)
    for other in (
        lambda *each: checkpoint(ours, *each, use_reentrant=False),
        torch.compile(ours, backend="aot_eager", fullgraph=True),
        lambda *each: torch.vmap(ours)(*(x[None] for x in each))[0],
    ):
        torch.testing.assert_close([*outputs_and_gradients(other, inputs, upstream)[:2]], expected)


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (1, 2, 0, 8)])
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_empty_and_meta_tensors(shape, place):
    query = torch.ones(shape, requires_grad=True, device=place)
    attention(query, query, query, causal=1, window=2).sum().backward()
    assert query.grad.shape == shape


ONES = torch.ones(2, 4, 6, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": ONES[0]}, ValueError, r"\[batch, heads, sequence, width\]"),
        ({"key": ONES[:, :3], "value": ONES[:, :3]}, ValueError, "heads divide"),
        ({"key": ONES[..., :4]}, ValueError, r"key of shape \[2, 4, 6, 8\]"),
        ({"value": ONES[:, :, :5]}, ValueError, r"value of shape \[2, 4, 6, 8\]"),
        ({"value": ONES.half()}, TypeError, "one dtype"),
        ({"value": None}, TypeError, "None"),
        ({"mask": torch.ones(2, 6).bool()}, ValueError, r"broadcasts to \[2, 4, 6, 6\]"),
        ({"mask": torch.ones(6).long()}, TypeError, r"mask.bool\(\)"),
        ({"window": 0}, ValueError, "window=0"),
        ({"window": 2.5}, ValueError, "window=2.5"),
        ({"window": torch.tensor(3.0)}, ValueError, "whole number"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "Multiply the query"),
        ({"mask": causal_lower_right(6, 6)}, TypeError, "CausalBias"),
        ({"dropout": 2}, ValueError, "dropout=2"),
        ({"documents": torch.zeros(6).long()}, ValueError, r"documents of shape \[2, 6\]"),
        ({"documents": torch.zeros(2, 6)}, TypeError, "integers"),
        ({"documents": torch.zeros(2, 5).long(), "query": ONES[:, :, :5]}, ValueError, "a key for each query"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        attention(**{"query": ONES, "key": ONES, "value": ONES} | arguments)
