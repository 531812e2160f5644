"""One rank of one contender in host_cost.py."""

import logging
import os
import sys
import time
import warnings
from collections import Counter
from importlib import import_module
from itertools import pairwise
from types import FrameType
from typing import Any

import lightning.pytorch as pl
import torch
from gpu.simulator import probes
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from speed_strategy import SpeedStrategy

# Stage 3 takes a few steps to learn a pass's collectives.
WARM_UP = 6
# Python objects go through gloo, since no kernel could read them back.
BACKEND = "cpu:gloo,cuda:nccl"

for family in "llama", "gpt2":
    import_module(f"transformers.models.{family}.modeling_{family}")
# This asks the GPU whether a row holds several documents. None does, but the answer is never computed.
masking_utils.find_packed_sequence_indices = lambda position_ids: None  # type: ignore[assignment]


class Calls:
    """Counts the Python functions that one thread enters, and the time in each but not in those that it calls."""

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()
        self.seconds: Counter[Any] = Counter()
        self._current, self._since = None, 0.0

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if event in ("call", "return"):
            self.seconds[self._current] += time.perf_counter() - self._since
            self.counts[frame.f_code] += event == "call"
            running = frame if event == "call" else frame.f_back
            self._current, self._since = running and running.f_code, time.perf_counter()  # type: ignore[assignment]

    def costliest(self, count: int) -> str:
        del self.seconds[None]
        return "\n".join(
            f"{1e3 * seconds:8.2f} ms {self.counts[code]:6} {'/'.join(code.co_filename.split('/')[-2:])} {code.co_name}"
            for code, seconds in self.seconds.most_common(count)
        )


class Task(pl.LightningModule):
    def __init__(self, config: dict[str, Any], contender: str, options: Any, queue: Any) -> None:
        super().__init__()
        self.config, self.contender, self.options, self.queue = config, contender, options, queue
        self.is_ours = contender.startswith("speed")
        self.times: list[list[float]] = []
        self.calls = Calls()

    def configure_model(self) -> None:
        config = AutoConfig.for_model(**self.config, use_cache=False, tie_word_embeddings=True)
        with self.trainer.strategy.root_device:
            self.model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
        if self.contender == "fsdp2":
            base, policy = self.model.base_model, MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for module in (*(base.layers if config.model_type == "llama" else base.h), self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=policy)  # type: ignore[index]

    def training_step(self, tokens: Tensor) -> Tensor:
        self.times.append([time.perf_counter()])
        loss = self.model(tokens, labels=tokens).loss
        self.times[-1].append(time.perf_counter())
        return loss

    def on_after_backward(self) -> None:
        self.times[-1].append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=not self.is_ours or None)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if self.is_ours:
            self.clip_gradients(optimizer, 1.0)
        else:  # Lightning refuses to clip for a fused optimizer under autocast.
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        """After the timed steps comes one that is counted, with backward on this thread."""
        if index == WARM_UP - 1:
            torch.cuda.reset_peak_memory_stats()
        if index == WARM_UP + self.options.steps:
            self.launches = -probes.launches()
            torch.autograd.set_multithreading_enabled(False)
            sys.setprofile(self.calls)
        if index > WARM_UP + self.options.steps:
            sys.setprofile(None)
            self.launches += probes.launches()
            self.end()

    def end(self) -> None:
        """Without ending the fit, which would copy all of the model's state to the host."""
        if self.global_rank == 0:
            self.queue.put(self.results())
        if self.options.devices > 1:
            torch.distributed.all_reduce(torch.zeros(1))
        os._exit(0)

    def results(self) -> dict[str, Any]:
        steps = [(*times, following[0]) for times, following in pairwise(self.times[WARM_UP:-1])]
        return {
            "step": [end - start for start, _, _, end in steps],
            "forward": [times[1] - times[0] for times in steps],
            "backward": [times[2] - times[1] for times in steps],
            "rest": [times[3] - times[2] for times in steps],
            "calls": self.calls.counts.total(),
            "launches": self.launches,
            "peak": torch.cuda.max_memory_allocated(),
            "profile": self.calls.costliest(self.options.profile),
        }


def make_strategy(contender: str, devices: int) -> Any:
    if contender == "stock":
        return "auto"
    if contender == "ddp":
        return DDPStrategy(process_group_backend=BACKEND)
    if contender == "fsdp2":
        return ModelParallelStrategy(data_parallel_size=devices, tensor_parallel_size=1, process_group_backend=BACKEND)
    stage: Any = 2 if contender == "speed" else int(contender.removeprefix("speed_stage_"))
    return SpeedStrategy(stage=stage, process_group_backend=BACKEND)


def measure(workload: tuple, contender: str, options: Any, rank: int, port: int, queue: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    config, batch, length = workload
    task = Task(config, contender, options, queue)
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=options.devices,
        strategy=make_strategy(contender, options.devices),
        precision="bf16-mixed",
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    )
    batches = torch.zeros(WARM_UP + options.steps + 3, batch, length, dtype=torch.long)
    trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]
