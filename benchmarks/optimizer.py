"""Time gradient clipping plus an optimizer's step on 48M parameters, beside torch's quickest way to do the same.

python benchmarks/optimizer.py [--optimizers adamw sgd ...] [--device cuda] [--rounds 30] [--threads N]
"""

import argparse
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from foreach_optimizers import ForeachLAMB, ForeachLion
from timing import time_once

from speed_strategy.ops import FusedAdagrad, FusedAdamW, FusedAdamW8bit, FusedLAMB, FusedLion, FusedSGD
from speed_strategy.ops.backend import describe_kernels

MAX_NORM = 1.0
WARMUP_ROUNDS = 3
COPY_SHARE_TARGET = 0.85


@dataclass
class Peer:
    name: str
    step: Callable[[], object]
    bytes_per_parameter: float
    prepare: Callable[[], object] = lambda: None
    cpu_target: float | None = None
    seconds: list[float] = field(default_factory=list)


@dataclass
class Contest:
    """`torchs` is the baseline. torch has no Lion, LAMB or 8-bit moments."""

    label: str
    torchs: Callable
    ours: Callable
    # Bytes of state for each parameter: the baseline's, and ours.
    state: tuple[float, float]
    # How often ours reads the master, the gradient and the state before it updates them.
    measures: int = 0
    cpu_targets: tuple[float | None, float | None] = (1.0, 1.0)


_ADAMW = "AdamW(fused=True)", partial(torch.optim.AdamW, fused=True)
_SGD = "SGD(momentum=0.9, fused=True)", partial(torch.optim.SGD, momentum=0.9, fused=True)
CONTESTS = {
    "adamw": Contest(*_ADAMW, FusedAdamW, (8, 8), cpu_targets=(1.15, 1.35)),
    "sgd": Contest(*_SGD, partial(FusedSGD, momentum=0.9), (4, 4)),
    "adagrad": Contest("Adagrad(fused=True)", partial(torch.optim.Adagrad, fused=True), FusedAdagrad, (4, 4)),
    "lion": Contest("Lion on foreach ops", ForeachLion, FusedLion, (4, 4)),
    "lamb": Contest("LAMB on foreach ops", ForeachLAMB, FusedLAMB, (8, 8), measures=1),
    # It is there to save memory, and is short of arithmetic rather than bandwidth.
    "adamw_8bit": Contest(*_ADAMW, FusedAdamW8bit, (8, 2.125), cpu_targets=(None, None)),
}


def llama_shapes(width: int = 512, hidden: int = 1408, layers: int = 10, vocabulary: int = 31232) -> list[tuple]:
    layer = [*[(width, width)] * 4, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * layers, (width,)]


def make_model(dtype: torch.dtype, device: torch.device) -> tuple[list[torch.nn.Parameter], Callable[[], None]]:
    """Parameters, and a stand-in for backward, which leaves gradients that need clipping."""
    parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=device) / 50) for shape in llama_shapes()]
    grads = [torch.randn_like(parameter) / 100 for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)

    def backward() -> None:
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad.copy_(grad)

    return parameters, backward


def torch_peer(contest: Contest, device: torch.device) -> Peer:
    parameters, backward = make_model(torch.float32, device)
    optimizer = contest.torchs(parameters)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        optimizer.step()

    # The norm reads 4 bytes, clipping reads and writes 4, and the update at least reads all and writes all but 4.
    return Peer(f"clip_grad_norm_ + {contest.label}, fp32", step, 24 + 2 * contest.state[0], backward)


def our_peer(contest: Contest, dtype: torch.dtype, device: torch.device) -> Peer:
    parameters, backward = make_model(dtype, device)
    optimizer, split = contest.ours(parameters, max_grad_norm=MAX_NORM), dtype == torch.bfloat16
    # The gradient is read twice. The master and the state are read and written.
    moved = (2 + contest.measures) * (dtype.itemsize + 4 + contest.state[1])
    name = f"{type(optimizer).__name__}, {'split bf16' if split else 'fp32'}"
    return Peer(name, optimizer.step, moved, backward, contest.cpu_targets[split])


def copy_peer(numel: int, device: torch.device) -> Peer:
    source = torch.ones(4 * numel, device=device)
    target = torch.empty_like(source)
    return Peer("copy_ of as many bytes", lambda: target.copy_(source), 32)


def verdict(value: float, target: float) -> str:
    return "met" if value >= target else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizers", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    os.environ["SPEED_REQUIRE_NATIVE"] = "1"
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    device = torch.device(arguments.device)
    numel = sum(torch.Size(shape).numel() for shape in llama_shapes())
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"{arguments.threads} threads"
    print(f"torch {torch.__version__}, {describe_kernels(device)}, {where}")
    print(f"{numel / 1e6:.1f}M parameters in {len(llama_shapes())} tensors, medians of {arguments.rounds} rounds")
    for name in arguments.optimizers:
        compare(CONTESTS[name], numel, device, arguments.rounds)


def compare(contest: Contest, numel: int, device: torch.device, rounds: int) -> None:
    peers = [
        torch_peer(contest, device),
        *(our_peer(contest, dtype, device) for dtype in (torch.float32, torch.bfloat16)),
        *([copy_peer(numel, device)] if device.type == "cuda" else []),
    ]
    for index in range(WARMUP_ROUNDS + rounds):
        # Each round starts with another peer, so that none always inherits the same cache and clock state.
        first = index % len(peers)
        for peer in peers[first:] + peers[:first]:
            peer.prepare()
            peer.seconds.append(time_once(peer.step, device))

    medians = [statistics.median(peer.seconds[WARMUP_ROUNDS:]) for peer in peers]
    rates = [peer.bytes_per_parameter * numel / median for peer, median in zip(peers, medians, strict=True)]
    for peer, median, rate in zip(peers, medians, rates, strict=True):
        ratio = medians[0] / median
        line = f"{peer.name:<56}{median * 1e3:8.2f} ms{rate / 1e9:8.1f} GB/s{ratio:6.2f}x"
        if device.type == "cuda":
            share = rate / rates[-1]
            line += f"{share:6.0%} of copy"
            if peer.cpu_target:
                line += f"  (target {COPY_SHARE_TARGET:.0%}: {verdict(share, COPY_SHARE_TARGET)})"
        elif peer.cpu_target:
            line += f"  (target {peer.cpu_target}x: {verdict(ratio, peer.cpu_target)})"
        print(line)


if __name__ == "__main__":
    main()
