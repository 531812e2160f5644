"""Times a reduce-scatter and an all-gather between the CPU ranks of one host, against gloo's own.

torchrun --standalone --nproc-per-node 2 benchmarks/collectives.py
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from speed_strategy.ops.accumulate import sum_into
from speed_strategy.zero.comm.groups import ProcessGroups, free_without_gil

# torch 2.13 deprecates the `_tensor` names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

Pair = tuple[Callable[[], object], Callable[[], object]]


def gloos_own(numel: int) -> Pair:
    full, shard = torch.ones(numel), torch.ones(numel // dist.get_world_size())
    return lambda: _reduce_scatter(shard, full), lambda: _all_gather(full, shard)


def ours(numel: int, ranks: ProcessGroups) -> Pair:
    gradients, full = ranks.outgoing(numel, torch.float32).fill_(1), torch.ones(numel)
    shard = torch.ones(numel // ranks.size)
    return (
        lambda: ranks.reduce_scatter(gradients, lambda parts: sum_into(shard, parts)).wait(),
        lambda: ranks.all_gather(full).wait(),
    )


def timed(function: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=64, help="of fp32 values")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    free_without_gil(dist.group.WORLD)
    size, groups = dist.get_world_size(), {}
    numel = options.mib * 2**18 // size * size
    for name, setting in (("speed over gloo", "0"), ("speed in shared memory", "1")):
        os.environ["SPEED_SHARED_MEMORY"] = setting
        groups[name] = ProcessGroups(torch.device("cpu"), size, timedelta(minutes=1))
    contenders = {"gloo's own": gloos_own(numel)} | {name: ours(numel, ranks) for name, ranks in groups.items()}
    rounds = [{name: [*map(timed, pair)] for name, pair in contenders.items()} for _ in range(options.rounds)]
    medians = {name: [statistics.median(each[name][i] for each in rounds) for i in range(2)] for name in contenders}
    if dist.get_rank() == 0:
        print("| | Reduce-scatter (ms) | Speed-up | All-gather (ms) | Speed-up |\n|---|---|---|---|---|")
        for name, pair in medians.items():
            cells = [
                f"{own * 1e3:.1f} | {base / own:.1f}x" for own, base in zip(pair, medians["gloo's own"], strict=True)
            ]
            print(f"| {name} | {' | '.join(cells)} |")
    for ranks in groups.values():
        ranks.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
