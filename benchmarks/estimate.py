"""What `speed estimate` prints, against the memory that `speed run` takes on 2 CPU ranks. For Linux.

A peak is the kernel's high-water mark of a rank's resident memory, above what the rank holds once it has run the same
recipe on a tiny model. The exit status is 1 if an estimate is more than 10% off.
"""

import argparse
import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoModelForCausalLM

from speed_strategy.cli import main as cli
from speed_strategy.recipe import train  # noqa: F401  The ranks are forked, and so share this import.
from speed_strategy.zero.comm import shm

RANKS, TOLERANCE = 2, 0.1
RECIPE = """
model: {model}
data:
  path: builtin:python-docs
  tokenizer: builtin:bytes
  sequence_length: 256
  batch_size: 2
  validation_fraction: 0.003
trainer: {{max_steps: 2, accelerator: cpu, precision: 32-true}}
sample: {{max_new_tokens: 0}}
"""
LLAMA = "hidden_size: 512, intermediate_size: 1408, num_hidden_layers: 8, num_attention_heads: 8"
TINY = "hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 2"
# The type, the sizes, a tiny model's sizes, and other overrides.
MODELS = {
    "llama": ("llama", f"{LLAMA}, vocab_size: 8192", TINY, ""),
    "gpt2": ("gpt2", "n_embd: 384, n_layer: 6, n_head: 6, vocab_size: 50257", "n_embd: 64, n_layer: 2, n_head: 2", ""),
    "qwen3": (
        "qwen3",
        f"{LLAMA}, num_key_value_heads: 2, head_dim: 64, vocab_size: 16384",
        f"{TINY}, num_key_value_heads: 2, head_dim: 32",
        "trainer.precision=bf16-mixed trainer.accumulate_grad_batches=2 data.batch_size=1 data.sequence_length=128 "
        "speed.activation_checkpointing=true",
    ),
    "lora": (
        "llama",
        "hidden_size: 256, intermediate_size: 704, num_hidden_layers: 12, num_attention_heads: 4, vocab_size: 4096",
        TINY,
        "model.lora.r=8 model.lora.target_modules=all-linear data.batch_size=8 data.validation_fraction=0.01",
    ),
    # The allowance for malloc's holes was fitted to the models above. Never fit it to those below.
    "neox": (
        "gpt_neox",
        "hidden_size: 640, intermediate_size: 2560, num_hidden_layers: 4, num_attention_heads: 10, vocab_size: 12000",
        TINY,
        "data.batch_size=5 data.sequence_length=96",
    ),
    "gemma2": (
        "gemma2",
        "hidden_size: 320, intermediate_size: 1280, num_hidden_layers: 10, num_attention_heads: 4, "
        "num_key_value_heads: 1, head_dim: 80, vocab_size: 20000",
        f"{TINY}, num_key_value_heads: 1, head_dim: 32",
        "data.batch_size=1 data.sequence_length=640",
    ),
}


def resident(field: str) -> float:
    """In MiB."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def take_peak() -> float:
    """Since the last call."""
    peak = resident("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def speed(*arguments: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main(arguments)
    if status:
        raise RuntimeError(errors.getvalue())
    return output.getvalue()


def rank_main(rank: int, folder: str, overrides: list[str], results: Any) -> None:
    logging.disable(logging.INFO)
    os.chdir(folder)
    # Otherwise the other rank's outgoing buffers would count in this one's resident memory too.
    shm._KEPT_MAPPED = 2**16
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=RANKS, rank=rank)
    speed("run", "tiny.yaml", *overrides)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    started, peaks = resident("VmRSS"), []
    take_peak()
    register_optimizer_step_post_hook(lambda *_: peaks.append(take_peak()))
    speed("run", "full.yaml", *overrides)
    results.put((rank, peaks[-1] - started, max(*peaks, take_peak()) - started))


def measure(folder: str, overrides: list[str]) -> list[float]:
    """The last step's peak on either rank, and the whole run's on the second rank and on the first, which saves."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [context.Process(target=rank_main, args=(i, folder, overrides, results)) for i in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("A rank has failed.")
    (_, first_step, first), (_, second_step, second) = sorted(results.get() for _ in ranks)
    return [max(first_step, second_step), second, first]


def prepare(folder: str, name: str, overrides: list[str]) -> str:
    """Write the two recipes, and return the estimate's table."""
    kind, full, tiny, _ = MODELS[name]
    for size, sizes in (("full", full), ("tiny", tiny)):
        model = f"{{config: {{model_type: {kind}, {sizes}}}}}"
        if name == "lora":  # It adapts only a model that has been saved.
            config = AutoConfig.for_model(kind, **{"vocab_size": 512} | yaml.safe_load(f"{{{sizes}}}"))
            with contextlib.redirect_stderr(io.StringIO()):
                AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, size))
            model = f"{{pretrained: ./{size}}}"
        Path(folder, f"{size}.yaml").write_text(RECIPE.format(model=model))
    return speed("estimate", str(Path(folder, "full.yaml")), *overrides)


def estimate(folder: str, name: str, overrides: list[str], stage: int) -> list[float]:
    """The same three figures, read from the table. In a process of its own, so that the ranks inherit nothing of it."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        table = pool.apply(prepare, (folder, name, overrides))
    row = next(line for line in table.splitlines() if line.startswith(f"stage {stage}  "))
    sizes = [float(number) * {"M": 1, "G": 1024}[unit] for number, unit in re.findall(r"([\d.]+) ([MG])iB", row)]
    _, training, peak, saving = sizes[:4]
    return [training, peak, max(peak, saving)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stages", nargs="+", type=int, choices=(1, 2, 3), default=[1, 2, 3])
    options = parser.parse_args()
    print("Estimated / measured, in MiB\n\n| Model | Stage | Training | Peak | Peak of the rank that saves |")
    print("|---|---|---|---|---|", flush=True)
    worst = 0.0
    for name in options.models:
        for stage in options.stages:
            overrides = [f"speed.stage={stage}", *MODELS[name][-1].split()]
            with tempfile.TemporaryDirectory() as folder:
                pairs = [*zip(estimate(folder, name, overrides, stage), measure(folder, overrides), strict=True)]
            cells = [
                f"{estimated:.0f} / {measured:.0f} ({estimated / measured - 1:+.0%})" for estimated, measured in pairs
            ]
            print(f"| {name} | {stage} | {' | '.join(cells)} |", flush=True)
            worst = max(worst, *(abs(estimated / measured - 1) for estimated, measured in pairs))
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
