"""Times whole Lightning steps of a 25M Llama under DDP and under speed, and records peak memory.

Each contender runs in processes of its own, in turn, for several rounds.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from typing import Any

CONTENDERS = ("ddp", "ddp_tuned", "speed", "speed_stage_1", "speed_stage_2")
WARM_UP = 3


def measure(contender: str, options: argparse.Namespace, micro_batches: int) -> None:
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.strategies import DDPStrategy
    from transformers import LlamaConfig, LlamaForCausalLM

    import speed_strategy  # noqa: F401

    tuned = contender == "ddp_tuned"
    step_ends: list[float] = []

    class Task(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            config = LlamaConfig(
                vocab_size=8192, hidden_size=512, intermediate_size=1408, num_hidden_layers=5, num_attention_heads=8,
                use_cache=False,
            )  # fmt: skip
            self.model = LlamaForCausalLM(config)

        def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 3e-4, fused=tuned or None)

        def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if tuned:  # Lightning refuses to clip for a fused optimizer under autocast.
                torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)
            else:
                super().configure_gradient_clipping(optimizer, *args, **kwargs)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % micro_batches == 0:
                if self.device.type == "cuda":
                    torch.cuda.synchronize()
                step_ends.append(time.perf_counter())

    steps = WARM_UP + max(3, options.batches // micro_batches)
    torch.manual_seed(0)
    tokens = torch.randint(8192, (steps * micro_batches * options.ranks * 2, 256))
    trainer = pl.Trainer(
        accelerator=options.device,
        devices=options.ranks,
        strategy=DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False) if tuned else contender,
        precision=options.precision,
        max_steps=steps,
        accumulate_grad_batches=micro_batches,
        gradient_clip_val=1.0,
        barebones=True,
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(tokens, batch_size=2))  # type: ignore[arg-type]
    if options.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = trainer.strategy.all_gather(torch.tensor(peak, device=trainer.strategy.root_device)).max().item()
    if trainer.is_global_zero:
        print(json.dumps({"seconds": [b - a for a, b in pairwise(step_ends[WARM_UP - 1 :])], "peak": peak}))


def compare(options: argparse.Namespace, micro_batches: int) -> None:
    results: dict[str, list[dict[str, Any]]] = {contender: [] for contender in options.contenders}
    for _ in range(options.rounds):
        for contender, runs in results.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--measure", contender, str(micro_batches)]
            done = subprocess.run(
                command, env=os.environ | {"SPEED_REQUIRE_NATIVE": "1"}, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(f"{contender} failed:\n{done.stderr}")
            runs.append(json.loads(done.stdout.splitlines()[-1]))

    print(f"\n{micro_batches} micro-batches, {options.ranks} {options.device} ranks, {options.precision}\n")
    print("| Strategy | Step (ms) | Speed-up | Peak memory (MiB) | Share |\n|---|---|---|---|---|")
    rows = [
        (name, statistics.median(s for run in runs for s in run["seconds"]), max(run["peak"] for run in runs))
        for name, runs in results.items()
    ]
    _, base_seconds, base_peak = rows[0]
    for name, seconds, peak in rows:
        time_cells = f"{seconds * 1e3:.0f} | {base_seconds / seconds:.2f}x"
        print(f"| {name} | {time_cells} | {peak / 2**20:.0f} | {peak / base_peak:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="ratios are to the first"
    )
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batches", type=int, default=16, help="micro-batches timed in each round")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure[0], options, int(options.measure[1]))
    else:
        for micro_batches in options.micro_batches:
            compare(options, micro_batches)


if __name__ == "__main__":
    main()
