"""Time and peak memory of the loss part of a DPO or distillation step: from the hidden states to their gradients.

python benchmarks/preferences.py dpo --tokens 4096 --classes 128256 --features 2048
python benchmarks/preferences.py distill --device cuda --features 2048 --teacher-features 3072

"plain torch" and "fused head" run the same code, without and with `fuse`. "ops" calls the ops itself. On a CPU all
three get our matrix products, since torch's own in bf16 can take many minutes.
"""

import argparse
import copy
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from cross_entropy import DTYPES, Step, peak_bytes
from timing import median_seconds
from torch import Tensor, nn

from speed_strategy import fuse, ops
from speed_strategy.ops.backend import describe_kernels
from speed_strategy.ops.products.dispatch import quicker_products

SEQUENCES, BETA, TEMPERATURE = 8, 0.1, 2.0


class Model(nn.Module):
    """A head, and the hidden states that a transformer would give it."""

    def __init__(self, options: argparse.Namespace, features: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(SEQUENCES, options.tokens // SEQUENCES, features))
        self.lm_head = nn.Linear(features, options.classes, bias=False)
        self.to(options.device, DTYPES[options.dtype])

    def forward(self) -> Tensor:
        return self.lm_head(self.hidden)


def written_log_probs(model: Model, targets: Tensor) -> Tensor:
    return model().float().log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)


def called_log_probs(model: Model, targets: Tensor) -> Tensor:
    return ops.linear_log_probs(model.hidden, model.lm_head.weight, targets)


def dpo(log_probs: Callable[[Model, Tensor], Tensor], targets: Tensor, policy: Model, reference: Model) -> Tensor:
    with torch.no_grad():
        baseline = log_probs(reference, targets).sum(1)
    chosen, rejected = (log_probs(policy, targets).sum(1) - baseline).chunk(2)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def written_divergence(student: Model, teacher: Model) -> Tensor:
    with torch.no_grad():
        wanted = (teacher().float() / TEMPERATURE).log_softmax(-1)
    return F.kl_div((student().float() / TEMPERATURE).log_softmax(-1), wanted, log_target=True, reduction="sum")


def called_divergence(student: Model, teacher: Model) -> Tensor:
    tensors = (student.hidden, student.lm_head.weight, teacher.hidden, teacher.lm_head.weight)
    return ops.linear_kl_div(*tensors, temperature=TEMPERATURE, reduction="sum")


def make_peers(options: argparse.Namespace, losses: dict[str, Tensor]) -> dict[str, Step]:
    """Each notes its loss in `losses`."""
    plain = nn.ModuleList(Model(options, width) for width in (options.features, options.teacher_features))
    plain[0].lm_head.requires_grad_(not options.frozen_head)
    fused = copy.deepcopy(plain, {id(param): param for param in plain.parameters()})
    for model in fused:
        fuse(model)
    written, called = written_divergence, called_divergence
    if options.loss == "dpo":
        targets = torch.randint(options.classes, plain[0].hidden.shape[:2], device=options.device)
        written, called = (partial(dpo, log_probs, targets) for log_probs in (written_log_probs, called_log_probs))

    def step(name: str, compute: Callable[[Model, Model], Tensor], models: nn.ModuleList) -> None:
        loss = compute(*models)
        torch.autograd.grad(loss, [param for param in models[0].parameters() if param.requires_grad])
        losses[name] = loss.detach()

    peers = {"plain torch": (written, plain), "fused head": (written, fused), "ops": (called, plain)}
    return {name: partial(step, name, *peer) for name, peer in peers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loss", choices=["dpo", "distill"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=4096, help=f"in {SEQUENCES} sequences")
    parser.add_argument("--classes", type=int, default=128256)
    parser.add_argument("--features", type=int, default=2048)
    parser.add_argument("--teacher-features", type=int, help="or the reference's; by default as --features")
    parser.add_argument("--frozen-head", action="store_true", help="as under LoRA")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures only memory")
    options = parser.parse_args()
    options.teacher_features = options.teacher_features or options.features

    os.environ["SPEED_REQUIRE_NATIVE"] = "1"
    torch.manual_seed(0)
    device, losses = options.device, {}
    peers = make_peers(options, losses)
    print(f"torch {torch.__version__}, {describe_kernels(device)}, {torch.get_num_threads()} threads")
    with quicker_products():
        peaks = {name: peak_bytes(step, device) for name, step in peers.items()}
        # The pass for memory has warmed them up.
        seconds = median_seconds(peers, device, rounds=options.rounds, warmup=0) if options.rounds else {}
    print(f"{'':14}{'loss':>12}{'peak MiB':>10}{'of plain':>10}{'ms':>10}")
    for name, peak in peaks.items():
        time = f"{seconds[name] * 1e3:10.1f}" if seconds else ""
        print(f"{name:14}{losses[name]:12.5f}{peak / 2**20:10.0f}{peak / peaks['plain torch']:10.3f}{time}")


if __name__ == "__main__":
    main()
