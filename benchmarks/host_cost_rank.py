"""One rank of one contender in host_cost.py."""

import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise, repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from gpu.simulator import probes
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from speed_strategy import SpeedStrategy

# Python objects go through gloo, since no kernel could read them back.
BACKEND = "cpu:gloo,cuda:nccl"

for family in "llama", "gpt2":
    import_module(f"transformers.models.{family}.modeling_{family}")
# This asks the GPU whether a row holds several documents. None does, but the answer is never computed.
masking_utils.find_packed_sequence_indices = lambda position_ids: None  # type: ignore[assignment]


class Sampler:
    """Shares the main thread's time out among Python functions, by looking often at which one is running."""

    def __init__(self) -> None:
        self.seconds: Counter[Any] = Counter()
        self._since = time.perf_counter()
        signal.signal(signal.SIGALRM, self._look)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)

    def _look(self, _: int, frame: Any) -> None:
        # A signal waits for Python code, so one that finds a function at its start came during the caller.
        frame = frame.f_back if frame.f_lasti < 6 else frame
        self.seconds[frame.f_code] += (now := time.perf_counter()) - self._since
        self._since = now

    def stop(self, steps: int) -> list[str]:
        signal.setitimer(signal.ITIMER_REAL, 0)
        return [
            f"{1e3 * seconds / steps:8.2f} ms  {'/'.join(Path(code.co_filename).parts[-2:])} {code.co_name}"
            for code, seconds in self.seconds.most_common()
        ]


class Task(pl.LightningModule):
    def __init__(self, config: dict[str, Any], contender: str, pipe: Connection) -> None:
        super().__init__()
        self.config, self.contender, self.is_ours = config, contender, contender.startswith("speed")
        self.marks: list[float] = []
        self.script = self.answer(pipe)

    def configure_model(self) -> None:
        config = AutoConfig.for_model(**self.config, use_cache=False, tie_word_embeddings=True)
        with self.trainer.strategy.root_device:
            self.model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
        if self.contender == "fsdp2":
            base, policy = self.model.base_model, MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for module in (*(base.layers if config.model_type == "llama" else base.h), self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=policy)  # type: ignore[index]

    def training_step(self, tokens: Tensor) -> Tensor:
        next(self.script)
        self.marks.append(time.perf_counter())
        loss = self.model(tokens, labels=tokens).loss
        self.marks.append(time.perf_counter())
        return loss

    def on_after_backward(self) -> None:
        self.marks.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=not self.is_ours or None)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if self.is_ours:
            self.clip_gradients(optimizer, 1.0)
        else:  # Lightning refuses to clip for a fused optimizer under autocast.
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def answer(self, pipe: Connection) -> Iterator[None]:
        """Does what the pipe asks for. Each `yield` lets one step run, from its `training_step` to the next."""
        while True:
            what, steps = pipe.recv()
            if what == "times":
                times = []
                for _ in range(steps):
                    self.marks.clear()
                    yield
                    marks = [*self.marks, time.perf_counter()]
                    times.append([marks[-1] - marks[0], *(after - before for before, after in pairwise(marks))])
                pipe.send(times)
            elif what == "counts":
                # With backward on this thread, its calls can be counted and sampled.
                torch.autograd.set_multithreading_enabled(False)
                yield
                torch.cuda.reset_peak_memory_stats()
                launches, events = probes.launches(), []
                sys.setprofile(lambda frame, event, _, events=events: events.append(event))  # type: ignore[misc]
                yield
                sys.setprofile(None)
                pipe.send((events.count("call"), probes.launches() - launches, torch.cuda.max_memory_allocated()))
            else:
                sampler = Sampler()
                yield from repeat(None, steps)
                pipe.send(sampler.stop(steps))


class ExitAtOnce(pl.Callback):
    """Ending a fit copies all of the model's state to the host, which may not have the memory."""

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        traceback.print_exception(exception)
        os._exit(1)


def make_strategy(contender: str, devices: int) -> Any:
    if contender == "stock":
        return "auto"
    if contender == "ddp":
        return DDPStrategy(process_group_backend=BACKEND)
    if contender == "fsdp2":
        return ModelParallelStrategy(data_parallel_size=devices, tensor_parallel_size=1, process_group_backend=BACKEND)
    stage: Any = int(contender.removeprefix("speed_stage_")) if "stage" in contender else 2
    graphs = contender == "speed_graphs"
    # No kernel writes the flag that says whether a step was skipped.
    return SpeedStrategy(stage=stage, cuda_graphs=graphs, max_skipped_steps=10**9, process_group_backend=BACKEND)


def serve(workload: tuple, contender: str, devices: int, rank: int, port: int, pipe: Connection) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    config, batch, length = workload
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=devices,
        strategy=make_strategy(contender, devices),
        precision="bf16-mixed",
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
        callbacks=[ExitAtOnce()],
    )
    batches = torch.zeros(batch, length, dtype=torch.long).expand(10**6, -1, -1)
    trainer.fit(Task(config, contender, pipe), torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]
