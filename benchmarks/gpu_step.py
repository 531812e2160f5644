"""Times whole Lightning steps on one GPU, under speed and its peers: bf16-mixed, AdamW, and clipping at 1.0.

A contender is parts joined by +. stock is plain Lightning. fused is AdamW(fused=True). compile is torch.compile on each
block and the loss. liger and flash are liger-kernel and flashoptim. 8bit is FusedAdamW8bit, and bf16 is
param_dtype="bf16". Each contender runs in a process of its own, with empty kernel caches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Result = dict[str, Any]

_LLAMA = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _llama(*sizes: int, vocabulary: int) -> dict[str, Any]:
    return {"model_type": "llama", "vocab_size": vocabulary, **dict(zip(_LLAMA, sizes, strict=True))}


_GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# The model, the batch and the sequence length. The tiny ones are for rehearsing with --device cpu.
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
CONTENDERS = ["stock", "speed", "speed+bf16", "speed+8bit", *MIXES, *DEEPSPEED]
_CACHES = ("SPEED_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def run(contender: str, workload: str, options: argparse.Namespace) -> Result | str:
    """The measurements, or why there are none."""
    config, batch, length = WORKLOADS[workload]
    settings = vars(options) | {"contender": contender, "config": config, "batch": batch, "length": length}
    command = [sys.executable, Path(__file__).with_name("gpu_step_contender.py"), json.dumps(settings)]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: os.path.join(folder, name) for name in _CACHES}
        done = subprocess.run(command, env=environment | {"SPEED_REQUIRE_NATIVE": "1"}, capture_output=True, text=True)
    line = next((line for line in done.stdout.splitlines() if line.startswith('{"seconds"')), None)
    if line is None:
        print(f"{contender} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        errors = [line for line in done.stderr.splitlines() if "Error" in line or "Exception" in line]
        return errors[-1].strip()[:120] if errors else f"exit status {done.returncode}"
    result = json.loads(line)
    last = result["losses"][-max(1, options.steps // 10) :]
    return result | {"rate": batch * length / statistics.median(result["seconds"]), "loss": statistics.mean(last)}


def row(name: str, result: Result | str, first: Result | None) -> str:
    if isinstance(result, str):
        return f"| {name} | not measured: {result} | | | | | |"
    rate, peak = result["rate"], result["peak_flops"]
    cells = [f"{rate:,.0f}", f"{rate / (first or result)['rate']:.2f}x"]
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
        "the fastest mix": max(mixes, key=lambda name: mixes[name]["rate"], default=None),
        "the smallest mix with fp32 moments": min(exact, key=lambda name: mixes[name]["peak"], default=None),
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


def compare(workload: str, options: argparse.Namespace) -> dict[str, Result]:
    print(f"\n{workload}\n")
    print("| Contender | Tokens a second | Speed-up | MFU | Peak (GiB) | First step (s) | Final loss |")
    print("|---|---|---|---|---|---|---|")
    results: dict[str, Result] = {}
    for contender in options.contenders:
        result = run(contender, workload, options)
        print(row(contender, result, next(iter(results.values()), None)), flush=True)
        if not isinstance(result, str):
            results[contender] = result
    print("", *{f"Measured on {result['device']}." for result in results.values()}, *comparisons(results), sep="\n")
    for name, result in results.items() if options.profile else ():
        print(f"\n{name}\n{result['profile']}")
    return results


def contender_name(name: str) -> str:
    known = {part for contender in CONTENDERS for part in contender.split("+")}
    if unknown := set(name.split("+")) - known:
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is none of {', '.join(sorted(known))}")
    return name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["llama-1.2b"])
    parser.add_argument("--contenders", nargs="+", type=contender_name, default=CONTENDERS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--warm-up", type=int, default=5, help="of the steps, those that aren't timed")
    parser.add_argument("--text", help="train on this file's bytes, and not on random tokens, to compare losses")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels of three further steps")
    parser.add_argument("--json", help="a file for all measurements")
    options = parser.parse_args()
    if not 0 < options.warm_up < options.steps:
        parser.error("--warm-up must be at least 1, and less than --steps")
    results = {}
    for workload in options.workloads:
        results[workload] = compare(workload, options)
        if options.json:
            Path(options.json).write_text(json.dumps(results))
    return int(any(len(measured) < len(options.contenders) for measured in results.values()))


if __name__ == "__main__":
    sys.exit(main())
