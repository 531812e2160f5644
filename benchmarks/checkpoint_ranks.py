"""The model and the ranks of the two checkpoint benchmarks."""

import logging
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from speed_strategy import SpeedStrategy
from speed_strategy.zero.comm.groups import free_without_gil

KINDS: dict[str, dict[str, Any]] = {
    "single": {},
    "sharded": {"checkpoint": "sharded"},
    "background": {"checkpoint": "sharded", "background_save": True},
}
RANKS = 2

# Ranks fork from a server that has done the imports.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["speed_strategy.lightning", "torch._dynamo"])


class Task(pl.LightningModule):
    """Square layers. A step's batch follows from its number, so a resumed run repeats an unbroken one."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers, self.width = layers, width

    def configure_model(self) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.ModuleList(torch.nn.Linear(self.width, self.width) for _ in range(self.layers))

    def training_step(self, _: Any) -> torch.Tensor:
        generator = torch.Generator().manual_seed(RANKS * self.global_step + self.global_rank)
        hidden = torch.randn(2, self.width, generator=generator)
        for layer in self.model:
            hidden = hidden + layer(hidden).tanh()
        return hidden.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def fit(task: Task, kind: str, steps: int, callbacks: list[pl.Callback], resume: str | None = None) -> None:
    """`kind` is "ddp", or a kind of checkpoint at stage 3."""
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if kind == "ddp" else SpeedStrategy(stage=3, **KINDS[kind]),
        max_steps=steps,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, torch.utils.data.DataLoader(range(10**5)), ckpt_path=resume)  # type: ignore[arg-type]


@contextmanager
def started(function: Callable[..., None], *arguments: Any) -> Iterator[list[Any]]:
    """The ranks' processes. Any that are left at the end are killed."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        ranks = [context.Process(target=_rank, args=(rank, store, function, arguments)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        try:
            yield ranks
        finally:
            for process in ranks:
                process.kill()
                process.join()


def run(function: Callable[..., None], *arguments: Any) -> None:
    with started(function, *arguments) as ranks:
        for process in ranks:
            process.join()
            if process.exitcode:
                raise SystemExit(f"A rank ended with status {process.exitcode}.")


def _rank(rank: int, store: str, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    free_without_gil(dist.group.WORLD)
    function(*arguments)
    dist.destroy_process_group()
