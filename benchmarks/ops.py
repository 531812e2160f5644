"""Time the norms, activations and rotary, forward plus backward, beside eager torch, torch.compile and Liger.

python benchmarks/ops.py [--device cuda] [--dtype bf16] [--rows N] [--width N] [--only NAME ...] [--no-compile]
"""

import argparse
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from timing import median_seconds
from torch import Tensor
from torch.nn import functional

from speed_strategy import ops
from speed_strategy.ops.backend import describe_kernels

CPU_TARGET = 1.5
COPY_SHARE_TARGET = 0.85
HEAD_WIDTH = 64
SEQUENCE = 512
EPS = 1e-6

# The dtype of activations, and that of parameters and the residual stream. "mixed" is what bf16 autocast gives.
DTYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
    "mixed": (torch.bfloat16, torch.float32),
}


@dataclass
class Case:
    """`reread` are the tensors that backward has to read again. `liger` takes Liger's functional module first."""

    name: str
    inputs: list[Tensor]
    reread: list[Tensor]
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    liger: Callable[..., Any] | None = None


def eager_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return (x * cos.unsqueeze(1) + torch.cat([-second, first], dim=-1) * sin.unsqueeze(1)).to(x.dtype)

    return rotate(query), rotate(key)


def cases(rows: int, width: int, narrow: torch.dtype, wide: torch.dtype, device: torch.device) -> Iterator[Case]:
    def new(*shape: int, dtype: torch.dtype = narrow) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device).requires_grad_()

    def rms(x: Tensor, w: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), w, EPS).to(narrow)

    def layer(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return functional.layer_norm(x, (width,), w, b, EPS).to(narrow)

    x, up, stream = new(rows, width), new(rows, width), new(rows, width, dtype=wide)
    weight, bias = new(width, dtype=wide), new(width, dtype=wide)
    yield Case(
        "rms_norm",
        [stream, weight],
        [stream],
        lambda x, w: ops.rms_norm(x, w, EPS, out_dtype=narrow),
        rms,
        lambda liger, x, w: liger.liger_rms_norm(x, w, EPS, in_place=False).to(narrow),
    )
    yield Case(
        "rms_norm + residual",
        [x, stream, weight],
        [stream],
        lambda x, r, w: ops.rms_norm(x, w, EPS, residual=r, out_dtype=narrow),
        lambda x, r, w: (rms(total := x + r, w), total),
        lambda liger, x, r, w: liger.liger_fused_add_rms_norm(x, r, w, EPS, in_place=False),
    )
    yield Case(
        "layer_norm",
        [stream, weight, bias],
        [stream],
        lambda x, w, b: ops.layer_norm(x, w, b, EPS, out_dtype=narrow),
        layer,
        lambda liger, x, w, b: liger.liger_layer_norm(x, w, b, EPS).to(narrow),
    )
    yield Case(
        "layer_norm + residual",
        [x, stream, weight, bias],
        [stream],
        lambda x, r, w, b: ops.layer_norm(x, w, b, EPS, residual=r, out_dtype=narrow),
        lambda x, r, w, b: (layer(total := x + r, w, b), total),
    )
    yield Case(
        "swiglu",
        [x, up],
        [x, up],
        ops.swiglu,
        lambda gate, up: functional.silu(gate) * up,
        lambda liger, gate, up: liger.liger_swiglu(gate, up),
    )
    for approximate, suffix in (("none", ""), ("tanh", ", tanh")):
        yield Case(
            f"geglu{suffix}",
            [x, up],
            [x, up],
            lambda gate, up, how=approximate: ops.geglu(gate, up, how),
            lambda gate, up, how=approximate: functional.gelu(gate, approximate=how) * up,
            (lambda liger, gate, up: liger.liger_geglu(gate, up)) if approximate == "tanh" else None,
        )
        yield Case(
            f"bias_gelu{suffix}",
            [x, bias],
            [x],
            lambda x, b, how=approximate: ops.bias_gelu(x, b, how),
            lambda x, b, how=approximate: functional.gelu(x + b.to(narrow), approximate=how),
        )
        yield Case(
            f"bias_gelu{suffix}, no bias",
            [x],
            [x],
            lambda x, how=approximate: ops.bias_gelu(x, None, how),
            lambda x, how=approximate: functional.gelu(x, approximate=how),
        )

    length, heads = min(rows, SEQUENCE), max(width // HEAD_WIDTH, 4)
    query, key = (new(rows // length, length, count, HEAD_WIDTH).transpose(1, 2) for count in (heads, heads // 4))
    angles = (torch.rand(1, length, HEAD_WIDTH // 2, device=device) * 7).repeat(1, 1, 2)
    yield Case(
        "rotary",
        [query, key, angles.cos().to(wide), angles.sin().to(wide)],
        [],
        ops.rotary,
        eager_rotary,
        lambda liger, *tensors: liger.liger_rope(*tensors),
    )


def training_step(function: Callable[..., Any], inputs: list[Tensor]) -> tuple[Callable[[], object], int]:
    """Forward plus backward, and the bytes of its inputs, outputs and both their gradients."""
    # Liger overwrites some of its inputs and gradients, so each peer has its own.
    inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    learned = [tensor for tensor in inputs if tensor.requires_grad]
    outputs = function(*inputs)
    upstream = [torch.randn_like(output) for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*inputs), learned, upstream)

    # An input and a residual of one dtype share a gradient, which is written once.
    gradients = {gradient.data_ptr(): gradient.nbytes for gradient in step()}
    return step, sum(tensor.nbytes for tensor in [*inputs, *upstream, *upstream]) + sum(gradients.values())


def measure(case: Case, device: torch.device, liger: Any, compiles: bool, rounds: int) -> str:
    step, moved = training_step(case.ours, case.inputs)
    peers = {"ours": step, "eager": training_step(case.eager, case.inputs)[0]}
    notes = ""
    if compiles:
        torch.compiler.reset()
        peers["compile"] = training_step(torch.compile(case.eager, fullgraph=True, dynamic=False), case.inputs)[0]
    if liger and case.liger:
        try:
            peers["liger"] = training_step(lambda *tensors: case.liger(liger, *tensors), case.inputs)[0]
        except Exception as error:
            notes = f"  (Liger failed: {error!r})"
    if device.type == "cuda":
        source = torch.ones((moved + sum(tensor.nbytes for tensor in case.reread)) // 8, device=device)
        target = torch.empty_like(source)
        peers["copy"] = lambda: target.copy_(source)

    seconds = median_seconds(peers, device, rounds=rounds)
    line = f"{case.name:<26}{seconds['ours'] * 1e3:8.3f} ms"
    for name in ("eager", "compile", "liger"):
        if name in seconds:
            line += f"   {name} {seconds[name] * 1e3:8.3f} ms {seconds[name] / seconds['ours']:5.2f}x"
    if device.type == "cuda":
        share = seconds["copy"] / seconds["ours"]
        line += f"   {share:4.0%} of copy (target {COPY_SHARE_TARGET:.0%}: {verdict(share, COPY_SHARE_TARGET)})"
    elif case.inputs[0].dtype == case.inputs[-1].dtype == torch.bfloat16:
        line += f"   (target {CPU_TARGET}x eager: {verdict(seconds['eager'] / seconds['ours'], CPU_TARGET)})"
    return line + notes


def verdict(value: float, target: float) -> str:
    return "met" if value >= target else "MISSED"


def import_liger() -> Any:
    try:
        return importlib.import_module("liger_kernel.transformers.functional")
    except ImportError as error:
        print(f"Liger is left out: {error}")
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--rows", type=int, help="2048 on a CPU and 8192 on a GPU by default")
    parser.add_argument("--width", type=int, help="2048 on a CPU and 4096 on a GPU by default")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="ops whose names start so")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    rows = (8192 if on_gpu else 2048) if arguments.rows is None else arguments.rows
    width = (4096 if on_gpu else 2048) if arguments.width is None else arguments.width
    if min(rows, width, arguments.rounds, arguments.threads) < 1:
        parser.error("--rows, --width, --rounds and --threads must be at least 1")
    if on_gpu and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    os.environ["SPEED_REQUIRE_NATIVE"] = "1"
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    device = torch.device(arguments.device)
    chosen = [
        case
        for case in cases(rows, width, *DTYPES[arguments.dtype], device)
        if case.name.startswith(tuple(arguments.only))
    ]
    if not chosen:
        parser.error(f"no op's name starts with {' or '.join(arguments.only)}")
    liger = import_liger() if on_gpu else None
    where = torch.cuda.get_device_name() if on_gpu else f"{arguments.threads} threads"
    print(f"torch {torch.__version__}, {describe_kernels(device)}, {where}")
    print(f"{rows} x {width}, {arguments.dtype}, forward plus backward, medians of {arguments.rounds} rounds")
    for case in chosen:
        print(measure(case, device, liger, arguments.compile, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
