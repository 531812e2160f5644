"""Times torch's own linear layers and attention on a CPU, forward plus backward, with and without our kernels."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from peak import core_peak
from timing import time_once
from torch import Tensor

from speed_strategy.ops import backend
from speed_strategy.ops.native.cpu import CpuLibrary
from speed_strategy.ops.products.dispatch import quicker_products

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
HEADS, WIDTH = 8, 64


def cases(dtype: torch.dtype) -> Iterator[tuple[str, Callable[..., Tensor], list[Tensor], float]]:
    """Each has a name, a function, its inputs, and the multiply-adds that its forward pass can't do without."""

    def new(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype).requires_grad_()

    def attention(name: str, batch: int, length: int, key_heads: int = HEADS, seen: Tensor | None = None) -> tuple:
        inputs = [new(batch, length, heads, WIDTH).transpose(1, 2) for heads in (HEADS, key_heads, key_heads)]
        options = {"attn_mask": seen, "is_causal": seen is None, "enable_gqa": key_heads != HEADS}
        scores = length * (length + 1) / 2 if seen is None else seen.sum().item()
        return name, partial(F.scaled_dot_product_attention, **options), inputs, 2 * batch * HEADS * WIDTH * scores

    for tokens, inputs, outputs in ((512, 512, 1408), (2048, 2048, 2048)):
        operands = [new(tokens, inputs), new(outputs, inputs)]
        yield f"Linear, {tokens} x {inputs} x {outputs}", F.linear, operands, tokens * inputs * outputs
    yield attention("Causal attention, 1 x 32", 1, 32)
    yield attention("Causal attention, 2 x 256", 2, 256)
    yield attention("Causal attention, 1 x 2048", 1, 2048)
    yield attention("With 2 key heads", 1, 2048, key_heads=2)
    query, key = torch.arange(2048)[:, None], torch.arange(2048)
    yield attention("With a window of 512", 1, 2048, seen=(key <= query) & (key > query - 512))
    yield attention("With documents of 300", 1, 2048, seen=(key <= query) & (key // 300 == query // 300))


def both_passes(function: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> None:
    torch.autograd.grad(function(*inputs), inputs, upstream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="use our AVX2 kernels on a CPU that has more")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.avx2:
        library = CpuLibrary("avx2")
        backend._library = lambda device: library

    for name in options.dtypes:
        print(f"\n{name}: a core peaks at {core_peak(name == 'bf16', options.threads) / 1e9:.0f} GFLOP/s\n")
        print("| Case | torch (ms) | Ours (ms) | Speed-up | Ours (GFLOP/s) |\n|---|---|---|---|---|")
        for case, function, inputs, work in cases(DTYPES[name]):
            step = partial(both_passes, function, inputs, torch.randn_like(function(*inputs)))
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for _ in range(options.rounds):
                for ours, times in seconds.items():
                    with quicker_products([DTYPES[name]]) if ours else nullcontext():
                        step()
                        times.append(time_once(step, torch.device("cpu")))
            torchs, our = map(statistics.median, seconds.values())
            cells = (
                case,
                f"{torchs * 1e3:.1f}",
                f"{our * 1e3:.1f}",
                f"{torchs / our:.2f}x",
                f"{6 * work / our / 1e9:.0f}",
            )
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
