"""csrc/common/functions.h, in the forms that the CPU library and the CUDA kernels get."""

import ctypes
import math

import pytest
import torch
from ops.accuracy import assert_accurate
from ops.emulator import HERE, build_library

from speed_strategy.ops.native.source import ROOT

FUNCTIONS = {
    "fast_exp(x)": torch.exp,
    "fast_log(x)": torch.log,
    "fast_tanh(x)": torch.tanh,
    "sigmoid(x)": torch.sigmoid,
    "standard_normal(x).cumulative": torch.special.ndtr,
    "standard_normal(x).density": lambda x: torch.exp(-x * x / 2) / math.sqrt(2 * math.pi),
}
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e30, -1e30, 1e-40, 89.0, -110.0]


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def evaluate(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    (folder / "main.cpp").write_text(
        '#include "common/functions.h"\nusing namespace gpu;\n'
        'extern "C" __attribute__((visibility("default"))) void run(int which, int count, float* values) {\n'
        f"  for (; count--; ++values) {{\n    float x = *values, all[] = {{{', '.join(FUNCTIONS)}}};\n"
        "    *values = all[which];\n  }\n}"
    )
    flags = ["-include", str(HERE / "cuda_on_cpu.h")] if request.param == "gpu" else []
    build_library(folder / "main.cpp", folder / "functions.so", f"-I{ROOT}", "-ffp-contract=off", *flags)
    run = ctypes.CDLL(str(folder / "functions.so")).run

    def call(name, x):
        values = x.clone()
        run(list(FUNCTIONS).index(name), len(values), ctypes.c_void_p(values.data_ptr()))
        return values

    call.form = request.param
    return call


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_give_what_torch_gives(evaluate, name):
    x = torch.tensor(SPECIAL)
    torch.testing.assert_close(evaluate(name, x), FUNCTIONS[name](x), rtol=2e-7, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("name", ["fast_exp(x)", "fast_log(x)", "fast_tanh(x)"])
def test_relative_error_is_a_few_units_in_the_last_place(evaluate, name):
    x = torch.cat([torch.linspace(-87, 88.7, 50_000), torch.randn(50_000), torch.logspace(-30, 0, 1000)])
    x = torch.cat([x.abs(), torch.logspace(-44, 38, 1000)]) if name == "fast_log(x)" else x
    exact = FUNCTIONS[name](x.double())
    units = 2 + x.abs() if (evaluate.form, name) == ("gpu", "fast_exp(x)") else 2
    assert ((evaluate(name, x) - exact).abs() <= units * 2.0**-23 * exact.abs()).all()


@pytest.mark.parametrize("name", ["sigmoid(x)", "standard_normal(x).density"])
def test_activations_are_as_accurate_as_torchs(evaluate, name):
    x = torch.randn(100_000) * 3
    assert_accurate(evaluate(name, x), FUNCTIONS[name](x), FUNCTIONS[name](x.double()))


def test_normal_distribution_gives_an_accurate_gelu(evaluate):
    x, gelu = torch.randn(100_000) * 2, torch.nn.functional.gelu
    assert_accurate(x * evaluate("standard_normal(x).cumulative", x), gelu(x), gelu(x.double()))
