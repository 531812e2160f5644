"""A rank's activation memory under `sequence_parallel`, beside the same sequence whole. Linux with glibc only.

Each figure is the largest growth of any rank's resident memory over the forward and backward pass of the second step.
"""

import argparse
import ctypes
import logging
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from checkpoint_cost import mebibytes
from transformers import LlamaConfig, LlamaForCausalLM

from speed_strategy import SpeedStrategy
from speed_strategy.zero.comm.groups import free_without_gil

_M_MMAP_THRESHOLD = -3


class Task(pl.LightningModule):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=1024,
            hidden_size=options.width,
            intermediate_size=options.width * 7 // 2,
            num_hidden_layers=options.layers,
            num_attention_heads=8,
            num_key_value_heads=4,
            use_cache=False,
        )
        self.model, self.ids = LlamaForCausalLM(config), torch.randint(1024, (1, options.length))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), eps=1e-4)

    def training_step(self, _: Any) -> torch.Tensor:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self.before = mebibytes("VmRSS")
        self.loss = self.model(self.ids, labels=self.ids).loss
        return self.loss

    def on_after_backward(self) -> None:
        self.growth = mebibytes("VmHWM") - self.before


def measure(rank: int, size: int, folder: str, options: argparse.Namespace) -> None:
    # Or malloc would keep freed tensors, and they would count as in use.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**15)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    os.environ.update(LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", Path(folder, f"store {size}").as_uri(), world_size=size, rank=rank)
    free_without_gil(dist.group.WORLD)
    for recomputes in (False, True):
        strategy = SpeedStrategy(sequence_parallel=size, activation_checkpointing=recomputes)
        trainer = pl.Trainer(accelerator="cpu", devices=size, strategy=strategy, max_steps=2, barebones=True)
        trainer.fit(task := Task(options), torch.utils.data.DataLoader(range(2)))  # type: ignore[arg-type]
        dist.all_reduce(growth := torch.tensor(task.growth), dist.ReduceOp.MAX)
        Path(folder, f"{size} {recomputes} {rank}").write_text(f"{growth.item()} {task.loss.item()}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    print("| Ranks | Checkpointing | MiB | Of one device's | Second step's loss |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for size in (sizes := [1, *options.sizes]):
            mp.start_processes(measure, (size, folder, options), size, start_method="fork")
        for recomputes in (False, True):
            rows = [[*map(float, Path(folder, f"{size} {recomputes} 0").read_text().split())] for size in sizes]
            for size, (growth, loss) in zip(sizes, rows, strict=True):
                figures = f"{growth:.0f} | {growth / rows[0][0]:.2f} | {loss:.6f}"
                print(f"| {size} | {'yes' if recomputes else 'no'} | {figures} |")


if __name__ == "__main__":
    main()
