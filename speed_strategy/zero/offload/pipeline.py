"""Runs CPU work over offloaded tensors in chunks, overlapping it with the next read and the last write."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from speed_strategy.ops.optim.grad_norm import sum_of_squares
from speed_strategy.zero.comm.streams import side_stream
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.placement import HOST, FileTensor, Held, is_on
from speed_strategy.zero.profiling import labelled

# Elements in a chunk, and in a batch of smaller ones. Three batches are in memory at once, at up to 18 bytes an
# element.
CHUNK_SIZE = 2**20


@dataclass
class Chunk:
    """Slices of tensors, and a function to run on their host copies.

    `run` gets the `read_only` tensors and then the `written` ones, which are copied back afterwards.
    """

    read_only: Sequence[Held]
    written: Sequence[Held]
    run: Callable[..., None]

    @property
    def tensors(self) -> list[Held]:
        return [*self.read_only, *self.written]


def spans(numel: int) -> Iterator[slice]:
    """The slices that divide a flat tensor into chunks. An empty tensor has one too."""
    return (slice(start, min(start + CHUNK_SIZE, numel)) for start in range(0, max(numel, 1), CHUNK_SIZE))


@labelled("offloaded")
def stream(chunks: Sequence[Chunk], device: torch.device) -> None:
    """Run the chunks. They see the work so far on the rank's `device`, and its later work sees what they wrote."""
    batches = list(_batches(chunks))
    with _Lane(device, "to host") as reading, _Lane(device, "to device") as writing:

        def read(batch: Sequence[Chunk]) -> tuple[list[list[Tensor]], _Copies]:
            staged = [[_room_for(held, device) for held in chunk.tensors] for chunk in batch]
            return staged, reading.copy([*zip(chain(*staged), chain(*(chunk.tensors for chunk in batch)), strict=True)])

        ahead, behind = [read(batch) for batch in batches[:1]], _Copies()
        for index, batch in enumerate(batches):
            ahead += [read(following) for following in batches[index + 1 : index + 2]]
            staged, arriving = ahead.pop(0)
            arriving.wait()
            results: list[tuple[Held, Held]] = []
            for chunk, values in zip(batch, staged, strict=True):
                chunk.run(*values)
                results += zip(chunk.written, values[len(chunk.read_only) :], strict=True)
            # torch keeps a pinned buffer until its copy has run, so only a file's write is waited for.
            behind.wait_for_files()
            behind = writing.copy(results)
        behind.wait_for_files()


def held_sum_of_squares(tensors: list[Held], device: torch.device) -> Tensor:
    """As `sum_of_squares`, on `device`, for tensors that may be offloaded."""
    if {getattr(tensor, "device", None) for tensor in tensors} == {device}:
        return sum_of_squares(tensors)  # type: ignore[arg-type]
    total = torch.zeros((), dtype=torch.float64, device=HOST)

    def add(values: Tensor) -> None:
        total.add_(sum_of_squares([values]))

    stream([Chunk([tensor[span]], [], add) for tensor in tensors for span in spans(tensor.numel())], device)
    return total.to(device)


@dataclass
class _Copies:
    files: Future | None = None
    event: torch.cuda.Event | None = None

    def wait_for_files(self) -> None:
        if self.files is not None:
            self.files.result()

    def wait(self) -> None:
        self.wait_for_files()
        if self.event is not None:
            self.event.synchronize()


class _Lane:
    """Copies in one direction, overlapping the CPU's work on the current batch."""

    def __init__(self, device: torch.device, purpose: str) -> None:
        # This thread reads or writes files. The caller waits for it before it runs a batch, and at the end.
        self._thread = ThreadPoolExecutor(1, "speed-strategy-files")
        # This stream copies to or from the GPU. The host waits for each read, and the compute stream for all copies at
        # the end.
        self._stream = side_stream(device, purpose) if device.type == "cuda" else None

    def __enter__(self) -> "_Lane":
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    @torch.no_grad()
    def copy(self, pairs: Sequence[tuple[Held, Held]]) -> _Copies:
        """Start copying the second of each pair to the first."""
        files, copies = [], _Copies()
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            queued = False
            for target, source in (pair for pair in pairs if pair[0] is not pair[1]):
                if isinstance(target, Tensor) and isinstance(source, Tensor):
                    target.copy_(source, non_blocking=True)
                    queued = True
                else:
                    files.append((target, source))
        if queued and self._stream is not None:
            copies.event = self._stream.record_event()
        if files:
            copies.files = self._thread.submit(_copy_files, files)
        return copies


def _copy_files(pairs: Sequence[tuple[Held, Held]]) -> None:
    for target, source in pairs:
        if isinstance(source, FileTensor) and isinstance(target, Tensor):
            source.read_into(target)
        elif isinstance(target, FileTensor) and isinstance(source, Tensor):
            target.write(source)


def _batches(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        numel = max(held.numel() for held in chunk.tensors)
        if batch and size + numel > CHUNK_SIZE:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += numel
    if batch:
        yield batch


def _room_for(held: Held, device: torch.device) -> Tensor:
    if isinstance(held, Tensor) and is_on(held, HOST):
        return held
    return buffer_pool.empty(held.numel(), held.dtype, HOST, pinned=is_on(held, device))
