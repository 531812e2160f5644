"""Times saving, resuming and exporting for each kind of checkpoint, and records the memory that they add. Linux only.

The stall is how long `trainer.save_checkpoint` holds training up. Ratios are to the blocking sharded save.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from checkpoint_ranks import KINDS, RANKS, Task, context, fit, run

from speed_strategy.cli.main import main as speed

WIDTH = 1000


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@contextmanager
def added_memory() -> Iterator[list[float]]:
    """How far the resident memory rose above what it was."""
    Path("/proc/self/clear_refs").write_text("5")
    before, added = mebibytes("VmRSS"), []
    yield added
    added.append(mebibytes("VmHWM") - before)


def record(folder: Path, **figures: float) -> None:
    """The largest over the ranks."""
    everyone: list[Any] = [figures] * RANKS
    if dist.is_initialized():
        dist.all_gather_object(everyone, figures)
    if not dist.is_initialized() or dist.get_rank() == 0:
        with (folder / "figures").open("a") as file:
            print(json.dumps({name: max(each[name] for each in everyone) for name in figures}), file=file)


def save(kind: str, layers: int, saves: int, folder: Path) -> None:
    class Saves(pl.Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            trainer.strategy.barrier()
            with added_memory() as added:
                start = time.perf_counter()
                trainer.save_checkpoint(folder / "saved.ckpt")
                stall = time.perf_counter() - start
                if kind == "background":  # As if saves were far apart.
                    trainer.strategy.checkpoints.finish()
            record(folder, stall=stall, written=time.perf_counter() - start, added=added[0])

    fit(Task(layers, WIDTH), kind, saves, [Saves()])


def resume(kind: str, layers: int, saves: int, folder: Path) -> None:
    class Resumed(Task):
        def configure_model(self) -> None:
            super().configure_model()
            self.start = time.perf_counter()

        def on_train_start(self) -> None:
            record(folder, resume=time.perf_counter() - self.start)

    fit(Resumed(layers, WIDTH), kind, saves + 1, [], str(folder / "saved.ckpt"))


def export(folder: Path) -> None:
    with added_memory() as added, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        start = time.perf_counter()
        speed(["export", str(folder / "saved.ckpt"), str(folder / "exported.ckpt")])
    record(folder, export=time.perf_counter() - start, export_added=added[0])


def measure(kind: str, layers: int, options: argparse.Namespace) -> dict[str, list[float]]:
    folder = Path(tempfile.mkdtemp(dir=options.folder))
    try:
        run(save, kind, layers, options.saves, folder)
        if kind != "background":
            run(resume, kind, layers, options.saves, folder)
        if kind == "sharded":
            (process := context.Process(target=export, args=(folder,))).start()
            process.join()
        lines = [json.loads(line) for line in (folder / "figures").read_text().splitlines()]
    finally:
        shutil.rmtree(folder)
    return {name: [line[name] for line in lines if name in line] for each in lines for name in each}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", nargs="+", type=int, default=[30, 100, 300], help="of parameters")
    parser.add_argument("--kinds", nargs="+", choices=["ddp", "single"], default=["single"], help="besides sharded")
    parser.add_argument("--saves", type=int, default=4, help="at least 2; the first is reported apart")
    parser.add_argument("--folder", help="where to save (default: TMPDIR)")
    options = parser.parse_args()
    print("| Parameters | Kind | Stall (s) | Ratio | First stall (s) | Written (s) | Added (MiB) | Resume (s) |")
    print("|---|---|---|---|---|---|---|---|")
    exports = []
    for millions in options.millions:
        results = {kind: measure(kind, millions, options) for kind in [*options.kinds, *[*KINDS][1:]]}
        blocking = statistics.median(results["sharded"]["stall"][1:])
        for kind, figures in results.items():
            stall, written = (statistics.median(figures[name][1:]) for name in ("stall", "written"))
            resumed = f"{figures['resume'][0]:.1f}" if "resume" in figures else ""
            cells = [f"{stall:.2f}", f"{stall / blocking:.2f}", f"{figures['stall'][0]:.2f}", f"{written:.2f}"]
            print(
                f"| {millions}M | {kind} | {' | '.join(cells)} | {max(figures['added']):.0f} | {resumed} |", flush=True
            )
        (seconds,), (added,) = results["sharded"]["export"], results["sharded"]["export_added"]
        exports.append(f"Export of {millions}M: {seconds:.1f} s, {added:.0f} MiB added")
    print("", *exports, sep="\n")


if __name__ == "__main__":
    main()
