"""Time and peak memory of cross-entropy and of linear + cross-entropy, forward plus backward, beside their peers.

python benchmarks/cross_entropy.py loss --dtype bf16 --tokens 2048 --classes 50257
python benchmarks/cross_entropy.py linear --device cuda --tokens 8192 --features 2048 --classes 128256
"""

import argparse
import importlib.util
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import median_seconds
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from speed_strategy.ops import cross_entropy, linear_cross_entropy
from speed_strategy.ops.backend import describe_kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Step = Callable[[], object]


def training_step(loss: Callable[..., Tensor], leaves: list[Tensor], target: Tensor) -> Step:
    return lambda: torch.autograd.grad(loss(*leaves, target), leaves)


def upcast_loss(logits: Tensor, target: Tensor) -> Tensor:
    """What autocast and transformers compute."""
    return F.cross_entropy(logits.float(), target)


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def loss_peers(options: argparse.Namespace, target: Tensor) -> dict[str, Step]:
    logits = torch.randn(options.tokens, options.classes, device=target.device).to(DTYPES[options.dtype])
    losses: dict[str, Callable[..., Tensor]] = {"speed": cross_entropy, "eager": upcast_loss}
    if logits.dtype != torch.float32:
        losses["eager, 16-bit loss"] = F.cross_entropy
    losses["torch.compile"] = torch.compile(upcast_loss)
    peers = {name: training_step(loss, [logits.requires_grad_()], target) for name, loss in losses.items()}
    if has_liger(target.device):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        # Liger overwrites its input.
        peers["Liger"] = training_step(LigerCrossEntropyLoss(), [logits.detach().clone().requires_grad_()], target)
    peers["one copy"] = logits.detach().clone
    return peers


def linear_peers(options: argparse.Namespace, target: Tensor) -> dict[str, Step]:
    device, dtype = target.device, DTYPES[options.dtype]
    input = torch.randn(options.tokens, options.features, device=device).to(dtype)
    weight = (torch.randn(options.classes, options.features, device=device) / options.features**0.5).to(dtype)

    def eager(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return upcast_loss(F.linear(input, weight), target)

    def speed(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(input, weight, target, chunk_size=options.chunk_size)

    def products(input: Tensor, weight: Tensor) -> Step:
        # Into memory that exists already, so that nothing but the products is timed.
        logits, grad_input, grad_weight = input.new_empty(len(input), len(weight)), input.clone(), weight.clone()
        return lambda: (
            torch.mm(input, weight.T, out=logits),
            torch.mm(logits, weight, out=grad_input),
            torch.mm(logits.T, input, out=grad_weight),
        )

    losses: dict[str, Callable[..., Tensor]] = {"speed": speed, "eager": eager, "torch.compile": torch.compile(eager)}
    if has_liger(device):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)
        losses["Liger"] = lambda input, weight, target: liger(weight, input, target)
    leaves = [tensor.detach().requires_grad_() for tensor in (input, weight)]
    peers = {name: training_step(loss, leaves, target) for name, loss in losses.items()}
    peers["three products"] = products(input, weight)
    if device.type == "cpu" and dtype != torch.float32:
        peers["three fp32 products"] = products(input.float(), weight.float())
    return peers


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that torch's allocator holds during the step, over what it held before. That includes the gradients."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("op", choices=["loss", "linear"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--classes", type=int, default=50257)
    parser.add_argument("--ignored", type=float, default=0.0, help="the share of tokens that are ignored")
    parser.add_argument("--chunk-size", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    options = parser.parse_args()

    os.environ["SPEED_REQUIRE_NATIVE"] = "1"
    torch.manual_seed(0)
    device = options.device
    target = torch.randint(options.classes, (options.tokens,), device=device)
    target[: round(options.ignored * options.tokens)] = -100
    peers = (loss_peers if options.op == "loss" else linear_peers)(options, target)
    peers = {name: step for name, step in peers.items() if name not in options.skip or name == "speed"}

    print(f"torch {torch.__version__}, {describe_kernels(device)}, {torch.get_num_threads()} threads")
    seconds = median_seconds(peers, device, rounds=options.rounds, warmup=1 if device.type == "cpu" else 3)
    print(f"{'':22}{'ms':>10}{'x speed':>10}{'peak MiB':>10}")
    for name, step in peers.items():
        memory = "" if "products" in name else f"{peak_bytes(step, device) / 2**20:.0f}"
        print(f"{name:22}{seconds[name] * 1e3:10.2f}{seconds[name] / seconds['speed']:10.2f}{memory:>10}")


if __name__ == "__main__":
    main()
