"""Runs CPU work over tensors that are kept elsewhere, with the next read and the last write under way meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from speed_strategy.zero import buffers
from speed_strategy.zero.placement import HOST, Held, is_on, load_into, store
from speed_strategy.zero.streams import side_stream, use_device

# Elements in a job. Three jobs are in memory at once, at up to 18 bytes an element.
JOB_SIZE = 2**20


@dataclass
class Job:
    """`run` gets the read-only tensors and then the others, on the host. The others are written back."""

    read_only: Sequence[Held]
    written: Sequence[Held]
    run: Callable[..., None]


def spans(numel: int) -> Iterator[slice]:
    """An empty tensor has one too."""
    return (slice(start, min(start + JOB_SIZE, numel)) for start in range(0, max(numel, 1), JOB_SIZE))


def stream(jobs: Sequence[Job], device: torch.device) -> None:
    """`device` is the rank's. Its work so far is waited for, and all writes have landed on return."""
    reading, writing = _after_compute(device, "reading"), _after_compute(device, "writing")

    def read(job: Job) -> list[Tensor]:
        with reading:
            return [_staged(held, pinned=device.type == "cuda") for held in (*job.read_only, *job.written)]

    def write(job: Job, values: Sequence[Tensor]) -> None:
        with writing, torch.no_grad():
            for held, tensor in zip(job.written, values, strict=True):
                store(held, tensor)

    with (
        ThreadPoolExecutor(1, "speed-strategy-read", use_device, (device,)) as reader,
        ThreadPoolExecutor(1, "speed-strategy-write", use_device, (device,)) as writer,
    ):
        ahead = [reader.submit(read, job) for job in jobs[:1]]
        behind: list[Future] = []
        for index, job in enumerate(jobs):
            values = ahead.pop().result()
            ahead += [reader.submit(read, following) for following in jobs[index + 1 : index + 2]]
            job.run(*values)
            if behind:
                behind.pop().result()
            behind.append(writer.submit(write, job, values[len(job.read_only) :]))
        for last in behind:
            last.result()


def _staged(held: Held, pinned: bool) -> Tensor:
    if isinstance(held, Tensor) and is_on(held, HOST):
        return held
    values = buffers.empty(held.numel(), held.dtype, HOST, pinned)
    load_into(values, held)
    return values


def _after_compute(device: torch.device, purpose: str) -> AbstractContextManager:
    """A stream for each direction, so that copies to and from the GPU overlap. Each copy blocks only its own thread."""
    if device.type != "cuda":
        return nullcontext()
    copies = side_stream(device, purpose)
    copies.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(copies)
