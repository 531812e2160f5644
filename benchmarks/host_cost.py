"""Measures what a Lightning step costs the host, on simulated GPUs whose kernels do nothing.

The workloads are those of gpu_step.py, in bf16-mixed with clipping at 1.0. Each contender has processes of its own,
and they take turns of a few steps, so that a busy machine slows them alike. A ratio is the median over the turns, and
is to the peer: on one device, stock Lightning with AdamW(fused=True), and on several, DDP, or FSDP2 for stage 3.
speed_graphs is cuda_graphs=True. It needs what tests/gpu/simulate.py does, and a core for each device.
"""

import argparse
import atexit
import multiprocessing
import os
import socket
import statistics
import sys
from pathlib import Path
from typing import Any

from gpu_step import WORKLOADS

TESTS = Path(__file__).resolve().parents[1] / "tests"
PEERS = {"speed": "ddp", "speed_stage_1": "ddp", "speed_graphs": "ddp", "speed_stage_3": "fsdp2"}
# Stage 3 takes a few steps to learn a pass's collectives.
WARM_UP = 6
STEPS_IN_A_TURN = 3
PROFILED_STEPS = 60


class Contender:
    """Its ranks, which are forked since importing takes longer than a run. They wait for their turn between steps."""

    def __init__(self, workload: str, name: str, options: argparse.Namespace) -> None:
        from host_cost_rank import serve

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._name, self._ranks, self._processes = name, [], []
        for rank in range(options.devices):
            ours, theirs = multiprocessing.Pipe()
            arguments = (WORKLOADS[workload], name, options.devices, rank, port, theirs)
            self._processes.append(process := multiprocessing.get_context("fork").Process(target=serve, args=arguments))
            process.start()
            atexit.register(process.kill)
            theirs.close()
            self._ranks.append(ours)
        self.ask("times", WARM_UP)

    def ask(self, what: str, steps: int) -> Any:
        """Rank 0's answer."""
        for rank in self._ranks:
            rank.send((what, steps))
        try:
            return next(iter([rank.recv() for rank in self._ranks]))
        except EOFError:
            sys.exit(f"{self._name} has failed.")

    def end(self) -> None:
        for process in self._processes:
            process.kill()


def compare(workload: str, options: argparse.Namespace) -> None:
    contenders = {name: Contender(workload, name, options) for name in options.contenders}
    # For each turn, the median milliseconds of a step and of its phases. The first step finds the caches cold.
    turns: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for _ in range(options.turns):
        for name, contender in contenders.items():
            steps = contender.ask("times", 1 + STEPS_IN_A_TURN)[1:]
            turns[name].append([1e3 * statistics.median(column) for column in zip(*steps, strict=True)])
    for name, contender in contenders.items():
        peer = "stock" if options.devices == 1 else PEERS.get(name)
        ratio = ""
        if peer in turns and peer != name:
            ratio = f"{statistics.median(a[0] / b[0] for a, b in zip(turns[name], turns[peer], strict=True)):.2f}"
        step, *phases = (f"{statistics.median(column):.1f}" for column in zip(*turns[name], strict=True))
        calls, launches, peak = contender.ask("counts", 1)
        cells = [workload, name, step, ratio, " + ".join(phases), f"{calls:,}", f"{launches:,}", f"{peak / 2**30:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if options.profile:
            print(*contender.ask("profile", PROFILED_STEPS)[: options.profile], sep="\n")
        contender.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["llama-135m", "gpt2", "llama-1.2b"])
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--contenders", nargs="+", help="stock, ddp, fsdp2, or the names of our strategies")
    parser.add_argument("--turns", type=int, default=30, help=f"of {STEPS_IN_A_TURN} timed steps each")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N costliest Python functions")
    options = parser.parse_args()
    several = ["ddp", "speed", "fsdp2", "speed_stage_3"]
    options.contenders = options.contenders or (["stock", "speed"] if options.devices == 1 else several)

    from gpu.simulator.runtime import is_loaded

    if not is_loaded():
        simulate = [str(TESTS / "gpu" / "simulate.py"), "--no-kernels", f"--devices={options.devices}"]
        os.execve(sys.executable, [sys.executable, *simulate, *sys.argv], os.environ | {"OMP_NUM_THREADS": "1"})
    print("| Workload | Contender | Step (ms) | Ratio | Forward + backward + rest | Python calls | Launches | GiB |")
    print("|---|---|---|---|---|---|---|---|")
    for workload in options.workloads:
        compare(workload, options)


if __name__ == "__main__":
    main()
