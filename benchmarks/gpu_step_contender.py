"""One contender of gpu_step.py on one workload, in a process of its own. It takes and prints JSON."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from filelock import FileLock
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.autograd import DeviceType
from transformers import AutoConfig, AutoModelForCausalLM

from speed_strategy import SpeedStrategy
from speed_strategy.monitor.flops import ModelFlops, device_peak
from speed_strategy.monitor.meter import peak_memory
from speed_strategy.monitor.timeline import Clock
from speed_strategy.ops import FusedAdamW8bit

PROFILED_STEPS = 3
PROFILED_KERNELS = 40
OPTIONS = {"bf16": ("param_dtype", "bf16"), "graphs": ("cuda_graphs", True), "fp8": ("fp8", True)}


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def prepare(model: Any, parts: set[str]) -> Callable[[Tensor], Tensor]:
    """Set the model up for these parts, and return its loss as a function of a batch."""
    is_llama, loss = model.config.model_type == "llama", None
    if "flash" in parts:
        from flashoptim import cast_model

        cast_model(model, dtype=torch.bfloat16)
    if "compile" in parts:
        for block in model.base_model.layers if is_llama else model.base_model.h:
            block.compile()
        loss = torch.compile(head_loss)
    if "liger" in parts:
        from liger_kernel.transformers import apply_liger_kernel_to_llama
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        # Inductor fuses a block by itself, and Liger has no blocks for GPT-2. Its loss serves in both cases.
        if is_llama and "compile" not in parts:
            apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)

        def loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
            # Autocast would convert the weight twice for each chunk of tokens. Each chunk also reads and writes the
            # weight's whole gradient, so they are as large as in Liger's own set-up for GPT-OSS.
            return liger_fused_linear_cross_entropy(hidden.bfloat16(), weight.bfloat16(), labels, chunk_mem_const=8)

    if loss is None:
        return lambda tokens: model(tokens, labels=tokens).loss

    def from_hidden_states(tokens: Tensor) -> Tensor:
        hidden = model.base_model(tokens).last_hidden_state
        return loss(hidden.flatten(0, 1), model.lm_head.weight, F.pad(tokens[:, 1:], (0, 1), value=-100).flatten())

    return from_hidden_states


def make_strategy(parts: set[str], batch: int) -> Any:
    if "speed" in parts:
        options = {name: value for part, (name, value) in OPTIONS.items() if part in parts}
        return SpeedStrategy(**options) if options else "speed"
    for name in (part for part in parts if part.startswith("deepspeed_stage_")):
        return DeepSpeedStrategy(
            stage=int(name.split("_")[2]),
            offload_optimizer=name.endswith("offload"),
            pin_memory=True,
            logging_batch_size_per_gpu=batch,
        )
    return "auto"


class Task(pl.LightningModule):
    def __init__(self, model: Any, parts: set[str], options: Any) -> None:
        super().__init__()
        self.model, self.parts, self.options = model, parts, options
        self.loss_of = prepare(model, parts)
        self.losses: list[Tensor] = []
        self.ends: list[Any] = []
        self.profiler = torch.profiler.profile()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.loss_of(tokens)
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self) -> Any:
        parts, settings = self.parts, {"lr": 3e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
        if "flash" in parts:
            from flashoptim import FlashAdamW as kind
        elif "deepspeed_stage_2_offload" in parts:
            from deepspeed.ops.adam import DeepSpeedCPUAdam as kind
        else:
            kind = FusedAdamW8bit if "8bit" in parts else torch.optim.AdamW
            settings |= {"fused": True} if "fused" in parts else {}
        optimizer = kind(self.parameters(), **settings)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=max(1, self.options.steps // 10))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        # Events, so that the host may run ahead of the GPU as it does in real training.
        self.ends.append(Clock(self.device).now())
        if index == 0:
            self.ends[0].synchronize()
            self.first_ended = time.perf_counter()
        if index + 1 == self.options.steps:
            self.peak = peak_memory(self.device)
            if self.options.profile:
                self.profiler.start()

    def on_train_end(self) -> None:
        if self.options.profile:
            self.ends[-1].synchronize()
            self.profiler.stop()


class ClipsItself(Task):
    """Lightning refuses to clip for a fused optimizer under autocast."""

    def configure_gradient_clipping(self, *args: Any, **kwargs: Any) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)


def make_batches(options: Any, vocabulary: int) -> Tensor:
    """Random tokens, or random stretches of a text's bytes. All contenders get the same."""
    generator = torch.Generator().manual_seed(0)
    count = (options.steps + PROFILED_STEPS * options.profile, options.batch)
    if options.text is None:
        return torch.randint(vocabulary, (*count, options.length), generator=generator)
    stretches = torch.frombuffer(bytearray(Path(options.text).read_bytes()), dtype=torch.uint8).unfold(
        0, options.length, 1
    )
    return stretches[torch.randint(len(stretches), count, generator=generator)].long()


def costliest(profiler: Any, on_gpu: bool) -> str:
    """Milliseconds and calls in a step, for each kernel, or on a CPU for each op."""
    events = [each for each in profiler.key_averages() if (each.device_type == DeviceType.CUDA) == on_gpu]
    costs = [
        (each.self_device_time_total if on_gpu else each.self_cpu_time_total, each.count, each.key)
        for each in events
        if not each.is_user_annotation
    ]
    total = (sum(cost[0] for cost in costs), sum(cost[1] for cost in costs), "in all")
    return "\n".join(
        f"{microseconds / 1e3 / PROFILED_STEPS:9.2f} ms {calls // PROFILED_STEPS:6} {name[:160]}"
        for microseconds, calls, name in [total, *sorted(costs, reverse=True)[:PROFILED_KERNELS]]
    )


def measure(options: Any) -> dict[str, Any]:
    device, parts = torch.device(options.device), set(options.contender.split("+"))
    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(**options.config, use_cache=False, tie_word_embeddings=True)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    flops, batches = ModelFlops(model).per_token(options.length), make_batches(options, config.vocab_size)
    strategy = make_strategy(parts, options.batch)
    task = (ClipsItself if strategy == "auto" and "fused" in parts else Task)(model, parts, options)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=device.type == "cuda")
    started = time.perf_counter()
    trainer = pl.Trainer(
        accelerator=options.device,
        devices=1,
        strategy=strategy,
        # With bf16 weights, autocast would only move norms and GELU back to fp32.
        precision="bf16-true" if "flash" in parts else "bf16-mixed",
        max_steps=len(batches),
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(task, loader)
    task.ends[-1].synchronize()
    ends = task.ends[options.warm_up - 1 : options.steps]
    on_gpu = device.type == "cuda"
    return {
        "seconds": [before.elapsed_time(after) / 1e3 for before, after in pairwise(ends)],
        "first_step": task.first_ended - started,
        "peak": task.peak,
        "losses": torch.stack(task.losses[: options.steps]).tolist(),
        "flops_per_token": flops,
        # An unlisted card is timed on large products, which would take a simulated one minutes.
        "peak_flops": None if options.simulated else device_peak(device, torch.bfloat16),
        "device": torch.cuda.get_device_name(device) if on_gpu else "a CPU",
        "profile": costliest(task.profiler, on_gpu) if options.profile else None,
    }


def main(options: Any) -> None:
    # Imports take longer than the steps, so several contenders do theirs at once, and then take turns.
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(**options.config))]
    if "deepspeed" in options.contender:
        importlib.import_module("deepspeed")
    with FileLock(options.turn):
        # On a line of its own, whatever a library has left unfinished.
        print(f"\n{json.dumps(measure(options))}", flush=True)
        # The lock goes with the process, and so with its memory.
        os._exit(0)


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
