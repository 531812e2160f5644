"""Measures what a Lightning step costs the host, on simulated GPUs whose kernels do nothing.

The workloads are those of gpu_step.py, in bf16-mixed with clipping at 1.0. Contenders take turns, each in processes
of its own, and ratios are to the peer: on one device, stock Lightning with AdamW(fused=True), and on several, DDP, or
FSDP2 for stage 3. It needs what tests/gpu/simulate.py does, and a core for each device.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import sys
from pathlib import Path
from typing import Any

from gpu_step import WORKLOADS

TESTS = Path(__file__).resolve().parents[1] / "tests"
PEERS = {"speed": "ddp", "speed_stage_1": "ddp", "speed_stage_3": "fsdp2"}
PHASES = ("forward", "backward", "rest")


def run_once(workload: str, contender: str, options: argparse.Namespace) -> dict[str, Any]:
    """Rank 0's measurements. The ranks are forked, since importing takes longer than a run."""
    from host_cost_rank import measure

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [
        context.Process(target=measure, args=(WORKLOADS[workload], contender, options, rank, port, results))
        for rank in range(options.devices)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if results.empty():
        sys.exit(f"{contender} failed on {workload}.")
    return results.get()


def compare(workload: str, options: argparse.Namespace) -> None:
    runs: dict[str, list[dict[str, Any]]] = {contender: [] for contender in options.contenders}
    for _ in range(options.rounds):
        for contender, results in runs.items():
            results.append(run_once(workload, contender, options))

    def milliseconds(contender: str, key: str) -> float:
        """The quickest round's median, since other programs on the machine only ever add time."""
        return 1e3 * min(statistics.median(result[key]) for result in runs[contender])

    for contender, (result, *_) in runs.items():
        peer, step = "stock" if options.devices == 1 else PEERS.get(contender), milliseconds(contender, "step")
        ratio = f"{step / milliseconds(peer, 'step'):.2f}" if peer in runs and peer != contender else ""
        phases = " + ".join(f"{milliseconds(contender, phase):.1f}" for phase in PHASES)
        counts = f"{result['calls']:,} | {result['launches']:,} | {result['peak'] / 2**30:.1f}"
        print(f"| {workload} | {contender} | {step:.1f} | {ratio} | {phases} | {counts} |", flush=True)
        if options.profile:
            print(result["profile"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["llama-135m", "gpt2", "llama-1.2b"])
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--contenders", nargs="+", help="stock, ddp, fsdp2, or the names of our strategies")
    parser.add_argument("--steps", type=int, default=30, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N costliest Python functions")
    options = parser.parse_args()
    several = ["ddp", "speed", "fsdp2", "speed_stage_3"]
    options.contenders = options.contenders or (["stock", "speed"] if options.devices == 1 else several)

    from gpu.simulator.runtime import is_loaded

    if not is_loaded():
        simulate = [str(TESTS / "gpu" / "simulate.py"), "--no-kernels", f"--devices={options.devices}"]
        os.execve(sys.executable, [sys.executable, *simulate, *sys.argv], os.environ | {"OMP_NUM_THREADS": "1"})
    print(f"| Workload | Contender | Step (ms) | Ratio | {' + '.join(PHASES)} | Python calls | Launches | GiB |")
    print("|---|---|---|---|---|---|---|---|")
    for workload in options.workloads:
        compare(workload, options)


if __name__ == "__main__":
    main()
