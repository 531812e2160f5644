"""Times whole training steps of a language model under speed and its peers, and records peak memory and traffic.

Each contender runs in processes of its own, in turn, for several rounds. Ratios are to the first. On CPUs,
the model's arithmetic is also given as a share of what the cores could do in that time.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from peak import core_peak

RANK_SCRIPT = Path(__file__).with_name("training_step_rank.py")


def run_once(contender: str, options: argparse.Namespace, micro_batches: int, script: str) -> dict[str, Any]:
    settings = vars(options) | {"contender": contender, "micro_batches": micro_batches}
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launcher, script, json.dumps(settings)]
    done = subprocess.run(command, env=os.environ | {"SPEED_REQUIRE_NATIVE": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"seconds"')))


def compare(options: argparse.Namespace, micro_batches: int, script: str) -> None:
    results: dict[str, list[dict[str, Any]]] = {contender: [] for contender in options.contenders}
    for _ in range(options.rounds):
        for contender, runs in results.items():
            runs.append(run_once(contender, options, micro_batches, script))

    first = results[options.contenders[0]]
    print(f"\n{first[0]['parameters']:,} parameters, {options.ranks} {options.device} ranks, {options.precision}")
    print(f"{micro_batches} micro-batches of {options.sequences} x {options.tokens} tokens")
    # For a GPU, the share comes out as zero.
    core = math.inf
    if options.device == "cpu":
        core = core_peak(options.precision == "bf16-mixed", options.ranks * first[0]["threads"])
        print(f"A core peaks at {core / 1e9:.0f} GFLOP/s, and a rank's step has {first[0]['flops'] / 1e9:.1f} GFLOP")
    columns = ["Strategy", "Step (ms)", "Speed-up", "Of the cores' peak", "Peak (MiB)", "After imports (MiB)"]
    print(f"\n| {' | '.join(columns)} | Sent (bytes a parameter) | Loss |\n{'|---' * 8}|")
    for name, runs in results.items():
        seconds, base = (statistics.median(s for run in some for s in run["seconds"]) for some in (runs, first))
        peak, imports = (max(run[key] for run in runs) / 2**20 for key in ("peak", "imports"))
        sent, loss = runs[0]["sent"] / runs[0]["parameters"], runs[0]["loss"]
        share = runs[0]["flops"] / seconds / (core * runs[0]["threads"])
        cells = [name, f"{seconds * 1e3:.0f}", f"{base / seconds:.2f}x", f"{share:.0%}" if share else ""]
        cells += [f"{peak:.0f}", f"{imports:.0f}"]
        print(f"| {' | '.join(cells)} | {sent:.2f} | {loss:.3f} |")


def compare_all(options: argparse.Namespace, script: str) -> None:
    for micro_batches in options.micro_batches:
        compare(options, micro_batches, script)


def make_parser(description: str | None, contenders: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--contenders", nargs="+", default=["ddp", "ddp_tuned", "speed"], help=contenders)
    parser.add_argument("--model", choices=["narrow", "25M", "400M", "experts"], default="25M")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--sequences", type=int, default=2, help="in each micro-batch")
    parser.add_argument("--tokens", type=int, default=256, help="in each sequence")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], default="bf16-mixed")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--warm-up", type=int, default=2, help="steps, at least one")
    parser.add_argument("--batches", type=int, default=16, help="micro-batches timed in each round")
    parser.add_argument("--memory-cap", type=int, help="MiB of private memory for each rank (RLIMIT_DATA)")
    return parser


if __name__ == "__main__":
    names = (
        "names of Lightning strategies, or ddp_tuned, ddp_compiled, speed_unfused, fsdp2, deepspeed_zero2 or "
        "deepspeed_zero3. NAME+products lends a peer speed's matrix products and attention, and "
        "NAME+gloo turns shared memory off"
    )
    compare_all(make_parser(__doc__, names).parse_args(), str(RANK_SCRIPT))
