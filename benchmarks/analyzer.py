"""Times DataAnalyzer against DeepSpeed's on one metric, and at ten times the samples. Needs `pip install deepspeed`."""

import argparse
import io
import logging
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from speed_strategy.data import DataAnalyzer, SequenceLength, open_metric

WIDTH = 32
BATCH_SIZE = 1024
Analyse = Callable[[Any, Path], object]


class OneByOne(Dataset):
    """A user's own class, which can't be read in slices."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self.tokens = tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tokens[index]


def padded_tokens(samples: int) -> torch.Tensor:
    lengths = torch.randint(1, WIDTH + 1, (samples, 1), generator=torch.Generator().manual_seed(0))
    return (torch.arange(WIDTH) < lengths).to(torch.int32)


def length(batch: torch.Tensor) -> torch.Tensor:
    return (batch != 0).sum(1)


def arguments(folder: Path, function: Callable = length) -> dict[str, Any]:
    return {
        "batch_size": BATCH_SIZE,
        "metric_names": ["seqlen"],
        "metric_functions": [function],
        "metric_types": ["single_value_per_sample"],
        "metric_dtypes": [torch.int64],
        "save_path": str(folder),
    }


def deepspeed(dataset: Any, folder: Path) -> None:
    from deepspeed.runtime.data_pipeline.data_sampling import data_analyzer

    analyzer = data_analyzer.DataAnalyzer(dataset, **arguments(folder))
    with redirect_stdout(io.StringIO()):
        analyzer.run_map()
        analyzer.run_reduce()


def ours(dataset: Any, folder: Path, function: Callable = length, **options: Any) -> None:
    DataAnalyzer(dataset, **arguments(folder, function), progress=False, **options).run_map_reduce()


def numpy_loop(tokens: torch.Tensor, _: Path) -> None:
    """The least that an analyzer must do. It writes no files."""
    rows = tokens.numpy()
    lengths = [(rows[start : start + BATCH_SIZE] != 0).sum(1) for start in range(0, len(rows), BATCH_SIZE)]
    np.argsort(np.concatenate(lengths), kind="stable")


def seconds(analyse: Analyse, dataset: Any, rounds: int, lengths: np.ndarray) -> float:
    """The median, each time into an empty folder. The files are checked, outside the timing."""
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            analyse(dataset, Path(folder))
            times.append(time.perf_counter() - start)
            if analyse is not numpy_loop:
                assert np.array_equal(open_metric(folder, "seqlen").values, lengths)
    return statistics.median(times)


def compare(samples: int, rounds: int) -> None:
    # Imported before the clock starts, and with its line for each batch turned off.
    from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import logger

    logger.setLevel(logging.WARNING)
    tokens = padded_tokens(samples)
    lengths = length(tokens).numpy()
    built_in = partial(ours, function=SequenceLength(pad_id=0))
    cases: list[tuple[str, Any, dict[str, Analyse]]] = [
        ("tensor", tokens, {"ours": ours, "ours, built-in metric": built_in, "NumPy loop": numpy_loop}),
        ("Dataset class", OneByOne(tokens), {"ours": ours, "ours, 2 processes": partial(ours, num_threads=2)}),
    ]
    print(f"| {samples:,} samples in a | Analyzer | Time (s) | Speed-up |\n|---|---|---|---|")
    for kind, dataset, contenders in cases:
        baseline = seconds(deepspeed, dataset, 1, lengths)
        print(f"| {kind} | DeepSpeed | {baseline:.2f} | 1.0x |")
        for name, analyse in contenders.items():
            time_taken = seconds(analyse, dataset, rounds, lengths)
            print(f"| {kind} | {name} | {time_taken:.2f} | {baseline / time_taken:.1f}x |")


def scale(samples: int, rounds: int) -> None:
    print("\n| Samples | Time (s) | ns a sample | Opening (s) | Peak bytes a sample |\n|---|---|---|---|---|")
    for count in (samples, 10 * samples):
        # Narrow enough that both sizes are hashed whole. The analyzer skips that above 1 GiB.
        tokens = padded_tokens(count).to(torch.int16)
        time_taken = seconds(ours, tokens, rounds, length(tokens).numpy())
        with tempfile.TemporaryDirectory() as folder:
            # NumPy reports its arrays to tracemalloc. torch doesn't, and holds only a batch.
            tracemalloc.start()
            ours(tokens, Path(folder))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            start = time.perf_counter()
            open_metric(folder, "seqlen")
            opening = time.perf_counter() - start
        print(f"| {count:,} | {time_taken:.2f} | {time_taken / count * 1e9:.0f} | {opening:.2f} | {peak / count:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="of all but DeepSpeed, which runs once")
    options = parser.parse_args()
    torch.set_num_threads(1)
    compare(options.samples, options.rounds)
    scale(options.samples, options.rounds)


if __name__ == "__main__":
    main()
