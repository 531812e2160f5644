"""One rank of one contender in training_step.py, which passes its settings as JSON."""

import json
import os
import resource
import sys
import time
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
import psutil
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from speed_strategy import SpeedStrategy
from speed_strategy.ops.products.dispatch import quicker_products
from speed_strategy.zero.comm.groups import free_without_gil

DIMENSIONS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES = {
    # So narrow that a step is nearly all host work, as it is for a small model on a GPU.
    "narrow": (256, 16, 32, 30, 2),
    "25M": (8192, 512, 1408, 5, 8),
    "400M": (8192, 1024, 2816, 30, 16),
    # A Qwen3-MoE of 100M parameters. The third size is each expert's.
    "experts": (8192, 512, 352, 5, 8),
}
EXPERTS, CHOICES = 32, 4


class Run:
    def __init__(self, options: Any) -> None:
        self.options = options
        self.device = torch.device(options.device, int(os.environ["LOCAL_RANK"]) if options.device == "cuda" else None)
        self.steps = options.warm_up + max(2, options.batches // options.micro_batches)
        generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
        shape = (self.steps * options.micro_batches, options.sequences, options.tokens)
        self.sizes = dict(zip(DIMENSIONS, SIZES[options.model], strict=True))
        self.sizes["num_hidden_layers"] = options.layers or self.sizes["num_hidden_layers"]
        self.batches = torch.randint(self.sizes["vocab_size"], shape, generator=generator)
        self.imports = psutil.Process().memory_info().rss
        self.ends: list[tuple[float, int]] = []
        self.loss = self.parameters = self.threads = 0.0

    @property
    def flops(self) -> int:
        """Of a rank's step: three times forward's products. Attention counts only the causal half of its scores."""
        vocabulary, width, inner, layers, _ = self.sizes.values()
        inner *= CHOICES if self.options.model == "experts" else 1
        each_token = vocabulary * width + layers * width * (4 * width + 3 * inner + self.options.tokens)
        return 6 * each_token * self.options.tokens * self.options.sequences * self.options.micro_batches

    def build(self) -> PreTrainedModel:
        torch.manual_seed(0)
        family, sizes = "llama", self.sizes
        if self.options.model == "experts":
            family, sizes = "qwen3_moe", sizes | {"num_experts": EXPERTS, "num_experts_per_tok": CHOICES}
            sizes |= {"moe_intermediate_size": sizes["intermediate_size"]}
            sizes |= {"num_key_value_heads": sizes["num_attention_heads"]}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, use_cache=False, **sizes))
        self.parameters = sum(param.numel() for param in model.parameters())
        return model

    def end_step(self, loss: torch.Tensor) -> None:
        self.loss, self.threads = loss.item(), torch.get_num_threads()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        # What the system counts on the loopback interface, and not what a contender says of itself.
        counters = psutil.net_io_counters(pernic=True)
        self.ends.append(
            (time.perf_counter(), sum(c.bytes_sent for name, c in counters.items() if name in ("lo", "lo0")))
        )

    def report(self) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peaks = [torch.cuda.max_memory_allocated() if self.device.type == "cuda" else peak] * self.options.ranks
        if dist.is_initialized():
            free_without_gil(dist.group.WORLD)
            dist.all_gather_object(peaks, peaks[0])
        ends = self.ends[self.options.warm_up - 1 :]
        result = {
            "seconds": [after - before for (before, _), (after, _) in pairwise(ends)],
            "sent": (ends[-1][1] - ends[0][1]) / (len(ends) - 1) / self.options.ranks,
            "peak": max(peaks),
            **{name: getattr(self, name) for name in ("imports", "loss", "parameters", "flops", "threads")},
        }
        if os.environ["RANK"] == "0":
            print(json.dumps(result), flush=True)


class Task(pl.LightningModule):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.tuned = run, run.options.contender in ("ddp_tuned", "ddp_compiled")

    def configure_model(self) -> None:
        self.model = self.run.build()
        if self.run.options.contender == "ddp_compiled":
            self.model.compile()

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.run.options.contender.startswith("deepspeed") and "offload" in self.run.options.contender:
            from deepspeed.ops.adam import DeepSpeedCPUAdam

            return DeepSpeedCPUAdam(self.parameters(), 3e-4, weight_decay=0.01)
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=self.tuned or None)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if self.tuned:  # Lightning refuses to clip for a fused optimizer under autocast.
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)
        else:
            super().configure_gradient_clipping(optimizer, *args, **kwargs)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if (index + 1) % self.run.options.micro_batches == 0:
            self.run.end_step(self.loss)


def under_lightning(run: Run) -> None:
    options = run.options
    tuned = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
    special = {"ddp_tuned": tuned, "ddp_compiled": tuned, "speed_unfused": SpeedStrategy(fuse=False)}
    trainer = pl.Trainer(
        accelerator=options.device,
        devices=options.ranks,
        strategy=special.get(options.contender, options.contender),
        precision=options.precision,
        max_steps=run.steps,
        accumulate_grad_batches=options.micro_batches,
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(Task(run), torch.utils.data.DataLoader(run.batches, batch_size=None))  # type: ignore[arg-type]


# Lightning refuses these two on a CPU, so they get plain loops.


def under_fsdp2(run: Run) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(run.device.type, (run.options.ranks,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if run.options.precision == "bf16-mixed" else None)
    model = run.build()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    for micro_batches in run.batches.to(run.device).split(run.options.micro_batches):
        for tokens in micro_batches:
            loss = model(tokens, labels=tokens).loss
            (loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.end_step(loss)


def under_deepspeed(run: Run) -> None:
    import deepspeed

    deepspeed.init_distributed("gloo" if run.device.type == "cpu" else "nccl")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": run.options.micro_batches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": run.options.precision == "bf16-mixed"},
        # Its default buckets are 20 times this model's size.
        "zero_optimization": {
            "stage": int(run.options.contender[-1]),
            "reduce_bucket_size": 2**22,
            "stage3_prefetch_bucket_size": 2**22,
        },
    }
    model = run.build()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for micro_batches in run.batches.to(run.device).split(run.options.micro_batches):
        for tokens in micro_batches:
            loss = engine(tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
        run.end_step(loss)


def cap_memory(options: Any) -> None:
    if options.memory_cap:
        resource.setrlimit(resource.RLIMIT_DATA, (options.memory_cap * 2**20,) * 2)


def main() -> None:
    options = SimpleNamespace(**json.loads(sys.argv[1]))
    cap_memory(options)
    run = Run(options)
    name, _, variant = options.contender.partition("+")
    options.contender = name
    if variant == "gloo":
        os.environ["SPEED_SHARED_MEMORY"] = "0"
    loops = {"fsdp2": under_fsdp2, "deepspeed_zero2": under_deepspeed, "deepspeed_zero3": under_deepspeed}
    with quicker_products() if variant == "products" else nullcontext():
        loops.get(name, under_lightning)(run)
    run.report()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
