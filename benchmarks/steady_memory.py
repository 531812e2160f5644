"""Whether a rank's memory stays flat over a long fit, and over many fits in one process. Linux with glibc only.

Each figure is the larger rank's growth after a warm-up, which is the first quarter of the steps or fits.
"""

import argparse
import ctypes
import gc
import os
import threading
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from checkpoint_cost import mebibytes
from checkpoint_ranks import RANKS, Task, run

NAMES = ["ddp", "speed_stage_1", "speed", "speed_stage_3", "speed_stage_3_offload_nvme"]


def usage() -> torch.Tensor:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps of freed memory swings by tens of MiB.
    counts = len(gc.get_objects()), threading.active_count(), len(os.listdir("/proc/self/fd"))
    return torch.tensor([mebibytes("VmRSS"), *counts], dtype=torch.float64)


def fit(name: str, steps: int, precision: Any, *callbacks: pl.Callback) -> None:
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=name,
        precision=precision,
        max_steps=steps,
        gradient_clip_val=1.0,
        callbacks=list(callbacks),
        barebones=True,
    )
    trainer.fit(Task(4, 256), torch.utils.data.DataLoader(range(400)))  # type: ignore[arg-type]


def report(label: str, samples: list[torch.Tensor]) -> None:
    growth = samples[-1] - samples[0]
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"| {label} | {growth[0]:.1f} | {' | '.join(f'{count:.0f}' for count in growth[1:])} |", flush=True)


def measure(name: str, options: argparse.Namespace) -> None:
    def sample(trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step in (options.steps // 4, options.steps):
            samples.append(usage())

    samples: list[torch.Tensor] = []
    fit(name, options.steps, options.precision, pl.callbacks.LambdaCallback(on_train_batch_end=sample))
    report(f"{name} | {options.steps} steps", samples)
    samples.clear()
    for count in range(1, options.fits + 1):
        fit(name, 3, options.precision)
        if count in (options.fits // 4, options.fits):
            samples.append(usage())
    report(f"{name} | {options.fits} fits", samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", default=NAMES)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--fits", type=int, default=20)
    parser.add_argument("--precision", default="bf16-mixed")
    options = parser.parse_args()
    print("| Strategy | Over | Resident (MiB) | Python objects | Threads | Open files |\n|---|---|---|---|---|---|")
    for name in options.strategies:
        run(measure, name, options)


if __name__ == "__main__":
    main()
