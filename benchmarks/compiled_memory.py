"""The memory of a Llama at stage 3 on 2 CPU ranks, with and without torch.compile, beside DDP. Linux with glibc only.

Model state is what a rank holds just before the last optimizer step, and the peak is that step's. Both are resident
memory, above what the rank holds once it has run the same fit on a tiny model. The exit status is 1 if compiled blocks
take 10% more model state than uncompiled ones, or if a contender's losses aren't DDP's.
"""

import argparse
import ctypes
import gc
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from checkpoint_cost import mebibytes
from checkpoint_ranks import RANKS, context, run
from transformers import LlamaConfig, LlamaForCausalLM

from speed_strategy import SpeedStrategy

# Whether each runs under speed, and what it compiles.
CONTENDERS = {
    "DDP": (False, None),
    "stage 3": (True, None),
    "stage 3, compiled blocks": (True, "blocks"),
    "stage 3, compiled model": (True, "model"),
}
STEPS, VOCABULARY, STATE_LIMIT = 4, 4096, 1.1
# In 16 bits, a compiler rounds in other places than eager code does.
LOSS_LIMITS = {"32-true": 1e-5, "bf16-mixed": 2**-8}
_M_MMAP_THRESHOLD = -3


def resident() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return mebibytes("VmRSS")


class Task(pl.LightningModule):
    def __init__(self, width: int, layers: int, compiled: str | None, options: argparse.Namespace) -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_hidden_layers": layers}
        self.model = LlamaForCausalLM(
            LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, use_cache=False, **sizes)
        )
        for module in {None: [], "blocks": self.model.model.layers, "model": [self.model]}[compiled]:
            module.compile(backend=options.backend, fullgraph=True)
        self.tokens = options.tokens
        self.losses: list[float] = []

    def training_step(self, _: Any) -> torch.Tensor:
        Path("/proc/self/clear_refs").write_text("5")
        tokens = torch.randint(VOCABULARY, (2, self.tokens), generator=torch.Generator().manual_seed(self.global_rank))
        loss = self.model(tokens, labels=tokens).loss
        self.losses.append(loss.item())
        return loss

    def on_before_optimizer_step(self, _: Any) -> None:
        self.state = resident()

    def on_train_batch_end(self, *_: Any) -> None:
        self.peak = mebibytes("VmHWM")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-4, eps=1e-4)


def fit(name: str, width: int, layers: int, options: argparse.Namespace) -> tuple[float, float, list[float]]:
    sharded, compiled = CONTENDERS[name]
    task = Task(width, layers, compiled, options)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=SpeedStrategy(stage=3) if sharded else "ddp",
        precision=options.precision,
        max_steps=STEPS,
        barebones=True,
    )
    trainer.fit(task, torch.utils.data.DataLoader(range(RANKS * STEPS)))  # type: ignore[arg-type]
    return task.state, task.peak, task.losses


def measure(name: str, options: argparse.Namespace, results: Any) -> None:
    # Otherwise malloc keeps freed tensors' memory, by an amount that differs from run to run.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    fit(name, 32, 1, options)
    torch.compiler.reset()
    before = resident()
    state, peak, losses = fit(name, options.width, options.layers, options)
    largest = torch.tensor([state, peak]) - before
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        results.put((*largest.tolist(), losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="in each of a rank's two sequences")
    parser.add_argument("--precision", choices=LOSS_LIMITS, default="bf16-mixed")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    print("| Contender | Model state (MiB) | Peak (MiB) | Losses' distance from DDP's |\n|---|---|---|---|", flush=True)
    results, states, losses, distances = context.SimpleQueue(), {}, {}, {}
    for name in CONTENDERS:
        run(measure, name, options, results)
        states[name], peak, losses[name] = results.get()
        distances[name] = max(abs(ours / ddp - 1) for ours, ddp in zip(losses[name], losses["DDP"], strict=True))
        print(f"| {name} | {states[name]:.0f} | {peak:.0f} | {distances[name]:.1e} |", flush=True)
    ratio = states["stage 3, compiled blocks"] / states["stage 3"]
    print(f"\nCompiled blocks take {ratio:.2f} times the model state of uncompiled ones.")
    sys.exit(ratio > STATE_LIMIT or max(distances.values()) > LOSS_LIMITS[options.precision])


if __name__ == "__main__":
    main()
