"""Our CPU matrix product."""

import random

import pytest
import torch
from ops.accuracy import assert_accurate
from ops.cases import BF16, F16, F32

from speed_strategy.ops.native.cpu import Trait
from speed_strategy.ops.products import kernels
from speed_strategy.ops.products.matmul import matmul_into

each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=["f32", "bf16", "f16"])


def among_nans(shape, dtype, draw, transposed=False):
    """Random values, and the larger tensor that they lie in. A read past an edge spoils the result."""
    *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    left = draw.randint(0, 3)
    whole = torch.full((*batch, rows + 2, left + columns + draw.randint(0, 3)), torch.nan, dtype=dtype)
    inside = whole[..., 1:-1, left : left + columns].normal_()
    return inside.mT if transposed else inside, whole


def operands(batch, rows, depth, columns, dtype, draw):
    shapes = (*batch, rows, depth), (*batch, depth, columns)
    return [among_nans(shape, dtype, draw, transposed=draw.random() < 0.5)[0] for shape in shapes]


# They pass each limit of a tile, a panel, a block and a slice of the depth.
SHAPES = [
    (1, 1, 1),
    (7, 1, 65),
    (1, 33, 1),
    (5, 1025, 17),
    (1031, 6, 9),
    (13, 2100, 130),
    (9, 31, 1090),
    (520, 530, 70),
]


@each_dtype
def test_is_as_accurate_as_torch_in_any_layout_and_stays_within_its_tensors(each_cpu, dtype):
    draw = random.Random(0)
    for rows, depth, columns in SHAPES + [[draw.randint(1, 150) for _ in range(3)] for _ in range(25)]:
        batch = draw.choice([(), (), (3,)]) if rows * columns < 10**4 else ()
        left, right = operands(batch, rows, depth, columns, dtype, draw)
        out, whole = among_nans((*batch, rows, columns), dtype, draw)
        out.fill_(torch.nan)
        addend = draw.choice([None, torch.randn(columns), torch.randn(rows, 1), torch.randn(columns, rows).T])
        addend = None if addend is None else addend.to(dtype)
        alpha, beta = draw.choice([(1, 1), (-0.5, 3)])

        def formula(wide, left=left, right=right, addend=addend, alpha=alpha, beta=beta):
            return alpha * (left.to(wide) @ right.to(wide)) + (0 if addend is None else beta * addend.to(wide))

        matmul_into(out, left, right, addend, alpha=alpha, beta=beta)
        assert whole.isnan().sum() == whole.numel() - out.numel()
        # On a few numbers, torch's error is too much a matter of luck.
        if out.numel() > 500:
            assert_accurate(out, formula(F32).to(dtype), formula(torch.float64), f"{rows} x {depth} x {columns}")
        torch.testing.assert_close(out, formula(torch.float64).to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps)


@each_dtype
def test_adds_to_an_fp32_sum_without_rounding(each_cpu, dtype):
    left, right = (torch.randint(-9, 10, shape).to(dtype) for shape in ((40, 1301), (1301, 70)))
    total = torch.full((40, 70), 0.25)
    matmul_into(total, left, right, total)
    assert torch.equal(total.double(), left.double() @ right.double() + 0.25)


@each_dtype
def test_expanded_and_strided_operands(each_cpu, dtype):
    right = torch.randint(-3, 4, (60, 80)).to(dtype)[::2, ::2]
    for left in (torch.ones(()), torch.arange(30.0) % 3, torch.arange(20.0)[:, None] % 3):
        left = left.to(dtype).expand(20, 30)
        assert torch.equal(matmul_into(left.new_empty(20, 40), left, right).float(), left.float() @ right.float())


@each_dtype
def test_infinity_and_nan_reach_only_their_row_and_column(each_cpu, dtype):
    left, right = torch.ones(9, 21, dtype=dtype), torch.ones(21, 70, dtype=dtype)
    left[3, 20], right[0, 65], right[20, 2] = torch.inf, torch.nan, 0
    expected = (left.double()[:, :, None] * right.double()).sum(1).to(dtype)
    torch.testing.assert_close(matmul_into(left.new_empty(9, 70), left, right), expected, equal_nan=True)


@each_dtype
def test_threads_give_the_same_bits_and_so_do_instruction_sets_in_fp32(use_cpu, dtype):
    draw, first = random.Random(1), {}
    pairs = [operands((), *shape, dtype, draw) for shape in ((200, 1100, 150), (70, 300, 400), (1100, 64, 64))]
    for instruction_set in ("avx2", "avx512"):
        use_cpu(instruction_set)
        in_pairs = dtype == BF16 and Trait.BF16 in kernels.traits()
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            results = [matmul_into(left.new_empty(len(left), right.shape[1]), left, right) for left, right in pairs]
            assert all(map(torch.equal, results, first.setdefault(in_pairs, results)))


ALL, WITHOUT_BF16 = (F32, BF16, F16), (F32, F16)


@pytest.mark.parametrize(
    ("traits", "torch_has_bf16", "matmul", "attention"),
    [
        pytest.param(Trait.PRODUCTS | Trait.AMD | Trait.AVX512 | Trait.BF16, True, ALL, ALL, id="Zen 4"),
        pytest.param(Trait.PRODUCTS | Trait.AMD | Trait.AVX512, True, WITHOUT_BF16, WITHOUT_BF16, id="Zen 4, GCC 9"),
        pytest.param(Trait.PRODUCTS | Trait.AMD, False, (BF16, F16), ALL, id="Zen 3"),
        pytest.param(Trait.PRODUCTS | Trait.AVX512, False, (), ALL, id="Skylake"),
        pytest.param(Trait.PRODUCTS | Trait.BF16 | Trait.AMX, True, (), WITHOUT_BF16, id="Sapphire Rapids"),
        pytest.param(Trait(0), True, (), (), id="Arm"),
    ],
)
def test_choice_follows_the_vendor_and_the_instructions(monkeypatch, traits, torch_has_bf16, matmul, attention):
    monkeypatch.setattr(kernels, "traits", lambda: traits)
    monkeypatch.setattr(kernels, "cpu_multiplies_bf16", lambda: torch_has_bf16)
    assert (kernels.matmul_dtypes(), kernels.attention_dtypes()) == (matmul, attention)
