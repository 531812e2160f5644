"""Times whole Lightning steps on one GPU, under speed and its peers: bf16-mixed, AdamW, and clipping at 1.0.

A contender is parts joined by +. stock is plain Lightning. fused is AdamW(fused=True). compile is torch.compile on each
block and the loss. liger and flash are liger-kernel and flashoptim. 8bit is FusedAdamW8bit, bf16 is
param_dtype="bf16", graphs is cuda_graphs=True and fp8 is fp8=True. Each contender runs in a process of its own, with
empty kernel caches.

The exit status is 1 if a contender fails, is cut off or isn't reached, or if none is measured. One whose package is
missing is skipped. Under tests/gpu/simulate.py it reports only the losses.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from gpu import jobs

Result = dict[str, Any]

_LLAMA = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _llama(*sizes: int, vocabulary: int) -> dict[str, Any]:
    return {"model_type": "llama", "vocab_size": vocabulary, **dict(zip(_LLAMA, sizes, strict=True))}


_GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# The model, the batch and the sequence length. The tiny ones are for rehearsals.
WORKLOADS = {
    "llama-1.2b": (_llama(2048, 8192, 16, 32, 8, vocabulary=128256), 4, 2048),
    "gpt2": (_GPT2, 16, 1024),
    "llama-135m": (_llama(576, 1536, 30, 9, 3, vocabulary=49152), 4, 512),
    "tiny-llama": (_llama(64, 128, 2, 4, 2, vocabulary=256), 2, 32),
    "tiny-gpt2": (_GPT2 | {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256}, 2, 32),
}
MIXES = ["fused", "compile+fused", "liger+fused", "compile+liger+fused", "liger+flash", "compile+flash"]
MIXES += ["compile+liger+flash"]
DEEPSPEED = ["deepspeed_stage_2+fused", "deepspeed_stage_3+fused", "deepspeed_stage_2_offload"]
# The most valuable first, since time may run out.
CONTENDERS = ["stock", "speed", *MIXES[:2], DEEPSPEED[0], "speed+graphs", "speed+fp8", *MIXES[2:]]
CONTENDERS += ["speed+bf16", "speed+8bit", *DEEPSPEED[1:]]
CONTENDER_SCRIPT = Path(__file__).resolve().with_name("gpu_step_contender.py")
# What a part needs, by the start of its name.
PACKAGES = {"liger": "liger_kernel", "flash": "flashoptim", "deepspeed": "deepspeed"}
_CACHES = ("SPEED_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def before_running(contender: str, simulated: bool) -> Result:
    needed = [package for part, package in PACKAGES.items() if part in contender]
    if missing := [package for package in needed if find_spec(package) is None]:
        return {"outcome": "skipped", "reason": f"{missing[0]} is not installed"}
    # The simulator runs neither Triton nor other packages' CUDA kernels.
    if simulated and (needed or "compile" in contender):
        return {"outcome": "skipped", "reason": "needs a real GPU"}
    return {"outcome": jobs.NOT_REACHED}


def command(workload: str, contender: str, options: argparse.Namespace, caches: Path) -> jobs.Command:
    config, batch, length = WORKLOADS[workload]
    settings = vars(options) | {"contender": contender, "config": config, "batch": batch, "length": length}
    settings["turn"] = caches / "turn"
    variables = {name: str(caches / workload / contender / name) for name in _CACHES}
    return jobs.Command([sys.executable, CONTENDER_SCRIPT, json.dumps(settings, default=str)], variables)


def result_of(ending: jobs.Ending, workload: str, steps: int, simulated: bool) -> Result:
    """The measurements, or why there are none. They stand even if the process then hangs as it exits."""
    if (measured := jobs.find_json(ending.output, "seconds")) is not None:
        loss = statistics.mean(measured["losses"][-max(1, steps // 10) :])
        if simulated:
            return {"outcome": "simulated", "loss": loss, "losses": measured["losses"]}
        _, batch, length = WORKLOADS[workload]
        rate = batch * length / statistics.median(measured["seconds"])
        return {"outcome": "measured", "rate": rate, "loss": loss} | measured
    if isinstance(ending.status, str):
        return {"outcome": ending.status, "output": ending.output[-2000:]}
    errors = [line.strip() for line in ending.output.splitlines() if "Error" in line or "Exception" in line]
    reason = errors[-1][:120] if errors else f"exit status {ending.status}"
    return {"outcome": "failed", "reason": reason, "output": ending.output[-2000:]}


def summary(result: Result) -> str:
    if result["outcome"] == "measured":
        return f"{result['rate']:,.0f} tokens a second, {result['peak'] / 2**30:.2f} GiB, loss {result['loss']:.4f}"
    if result["outcome"] == "simulated":
        return f"simulated, loss {result['loss']:.4f}"
    return result["outcome"] + (f": {result['reason']}" if "reason" in result else "")


def row(name: str, result: Result, first: Result) -> str:
    if result["outcome"] != "measured":
        return f"| {name} | {summary(result)} | | | | | |"
    rate, peak = result["rate"], result["peak_flops"]
    cells = [f"{rate:,.0f}", f"{rate / first['rate']:.2f}x"]
    cells += [f"{rate * result['flops_per_token'] / peak:.1%}" if peak else "", f"{result['peak'] / 2**30:.2f}"]
    return f"| {name} | {' | '.join(cells)} | {result['first_step']:.1f} | {result['loss']:.4f} |"


def comparisons(results: dict[str, Result]) -> list[str]:
    """Plain speed against each kind of peer that was measured."""
    if (ours := results.get("speed")) is None:
        return []
    mixes = {name: result for name, result in results.items() if name in MIXES}
    exact = [name for name in mixes if "flash" not in name]
    peers = {
        "DeepSpeed": DEEPSPEED[0],
        "the fastest mix with fp32 moments": max(exact, key=lambda name: mixes[name]["rate"], default=None),
        "the smallest mix with fp32 moments": min(exact, key=lambda name: mixes[name]["peak"], default=None),
        "the fastest mix with FlashOptim": max(mixes.keys() - exact, key=lambda n: mixes[n]["rate"], default=None),
        "Lightning": "stock",
    }
    return [
        f"Against {role} ({name}): {ours['rate'] / peer['rate']:.2f}x the tokens a second, "
        f"{ours['peak'] / peer['peak']:.0%} of the memory, "
        f"first step {ours['first_step'] - peer['first_step']:+.1f} s, "
        f"final loss {ours['loss'] / peer['loss'] - 1:+.2%}"
        for role, name in peers.items()
        if name is not None and (peer := results.get(name))
    ]


def print_table(title: str, results: dict[str, Result]) -> None:
    print(f"\n{title}\n")
    print("| Contender | Tokens a second | Speed-up | MFU | Peak (GiB) | First step (s) | Final loss |")
    print("|---|---|---|---|---|---|---|")
    measured = {name: result for name, result in results.items() if result["outcome"] == "measured"}
    for name, result in results.items():
        print(row(name, result, next(iter(measured.values()), result)))
    print("", *{f"Measured on {result['device']}." for result in measured.values()}, *comparisons(measured), sep="\n")
    for name, result in measured.items():
        if result["profile"]:
            print(f"\n{name}\n{result['profile']}")


def compare(options: argparse.Namespace, limits: jobs.Limits, caches: Path) -> int:
    machine = jobs.examine_machine(limits, needs_gpu=options.device == "cuda")
    simulated = options.simulated = machine["simulated"]
    workloads = options.workloads or ["tiny-llama" if simulated else "llama-1.2b"]
    results: dict[str, dict[str, Result]] = defaultdict(dict)
    commands = {}
    # Contender by contender, so that every workload has the first ones if time runs out.
    for contender in options.contenders:
        for workload in workloads:
            results[workload][contender] = before_running(contender, simulated)
            if results[workload][contender]["outcome"] == jobs.NOT_REACHED:
                commands[workload, contender] = command(workload, contender, options, caches)

    def save() -> None:
        if options.json:
            jobs.write_json(options.json, {"simulated": simulated, "machine": machine, "workloads": results})

    save()
    # With cores to spare, the next contenders do their imports meanwhile.
    at_once = max(1, min(4, (os.cpu_count() or 1) // 4)) if options.device == "cuda" else 1
    for (workload, contender), ending in limits.run(commands, at_once):
        result = results[workload][contender] = result_of(ending, workload, options.steps, simulated)
        save()
        print(f"{workload}, {contender}: {summary(result)}", flush=True)
        if result.get("output"):
            print(result["output"], file=sys.stderr, flush=True)
    for workload, each in results.items():
        print_table(workload + " (simulated)" * simulated, each)
    print(f"\n{jobs.SIMULATED}\n" * simulated, end="")
    outcomes = {result["outcome"] for each in results.values() for result in each.values()}
    return int(outcomes - {"skipped"} != {"simulated" if simulated else "measured"})


def contender_name(name: str) -> str:
    known = {part for contender in CONTENDERS for part in contender.split("+")}
    if unknown := set(name.split("+")) - known:
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is none of {', '.join(sorted(known))}")
    return name


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: llama-1.2b; simulated, tiny-llama")
    parser.add_argument("--contenders", nargs="+", type=contender_name, default=CONTENDERS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--warm-up", type=int, default=5, help="of the steps, those that aren't timed")
    parser.add_argument("--text", type=os.path.abspath, help="train on this file's bytes, to compare losses")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels of three further steps")
    parser.add_argument("--json", type=Path, help="a file for all measurements, written as they come")
    jobs.Limits.add_options(parser)
    options = parser.parse_args(arguments)
    if not 0 < options.warm_up < options.steps:
        parser.error("--warm-up must be at least 1, and less than --steps")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        return compare(options, jobs.Limits(options), Path(caches))


if __name__ == "__main__":
    jobs.exit_on_sigterm()
    sys.exit(main())
