"""Implements the option `offload_activations`: checkpoints' inputs wait for backward on the host or in a file.

Every checkpoint of torch's saves its inputs through the saved-tensor hooks in force, whoever has called it.
"""

import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakTensorKeyDictionary

from speed_strategy._logging import notice
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.comm.schedule import in_backward
from speed_strategy.zero.comm.streams import beside_compute, current_stream, side_stream, use_device
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.placement import HOST, Disk, FileTensor, Held, offloads, start_loading, store

# In bytes. Smaller tensors stay where they are.
_SMALLEST = 2**15
# In bytes. Tensors are kept in pages, since torch would round a pinned one up to a power of two, and since a batch of
# another length can then use the same memory or the same part of the file.
_PAGE = 2**26


def offloads_activations(config: SpeedConfig, device: torch.device) -> bool:
    return config.offload_activations and offloads(config, device)


class Transfer:
    """Copies under way to or from a flat tensor, whose memory must not be used again before they have ended."""

    def __init__(self, tensor: Tensor, end: torch.cuda.Event | Future | None = None) -> None:
        self.tensor, self._end = tensor, end
        self._stream = current_stream(tensor.device) if tensor.is_cuda else None

    def finish(self) -> Tensor:
        """The host waits only for a file."""
        end, self._end = self._end, None
        if isinstance(end, Future):
            end.result()
        if self._stream is not None:
            for stream in {self._stream, current := current_stream(self.tensor.device)}:
                if isinstance(end, torch.cuda.Event):
                    stream.wait_event(end)
            if current != self._stream:
                self.tensor.record_stream(current)
        return self.tensor

    def __del__(self) -> None:
        # Unlike `record_stream`, this frees the memory at once, however far ahead the host is. A file's thread holds
        # the tensor itself.
        if self._stream is not None and isinstance(self._end, torch.cuda.Event):
            self._stream.wait_event(self._end)


class ActivationStore:
    """Pinned host memory, or a file in `folder`."""

    def __init__(self, device: torch.device, folder: str | None) -> None:
        self.device = device
        self._disk = None if folder is None else Disk(folder, 0)
        # It reads and writes the file while blocks compute.
        self._thread: ThreadPoolExecutor | None = None

    def put(self, flat: Tensor) -> tuple[list[Held], Transfer]:
        parts = flat.split(_PAGE // flat.itemsize)
        pages = [self._page(len(part), flat.dtype) for part in parts]
        return pages, self._start(flat, [*zip(pages, parts, strict=True)], "to host")

    def get(self, pages: Sequence[Held]) -> Transfer:
        sizes = [page.numel() for page in pages]
        flat = torch.empty(sum(sizes), dtype=pages[0].dtype, device=self.device)
        return self._start(flat, [*zip(flat.split(sizes), pages, strict=True)], "to device")

    def close(self, wait: bool = True) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait)
            self._thread = None

    def _page(self, numel: int, dtype: torch.dtype) -> Held:
        if self._disk is None:
            return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=True)
        return self._disk.empty(room_for(numel), dtype)[:numel]

    def _start(self, flat: Tensor, pairs: Sequence[tuple[Any, Any]], purpose: str) -> Transfer:
        if self._disk is None:
            with beside_compute(self.device, purpose) as copied:
                for target, source in pairs:
                    target.copy_(source, non_blocking=True)
            return Transfer(flat, copied[0])
        if flat.is_cpu:  # Or the earlier blocks' tensors would stay in the process, as holes in malloc's heap.
            buffer_pool.trim()
        self._thread = self._thread or ThreadPoolExecutor(1, "speed-strategy-activations", use_device, (self.device,))
        stream = side_stream(self.device, purpose) if flat.is_cuda else None
        if stream is not None:
            stream.wait_stream(current_stream(self.device))
        return Transfer(flat, self._thread.submit(_copy_files, pairs, stream))


def room_for(size: int) -> int:
    """What a page of this size takes."""
    return 1 << (size - 1).bit_length()


def _copy_files(pairs: Sequence[tuple[Any, Any]], stream: torch.cuda.Stream | None) -> None:
    if stream is None:
        for target, source in pairs:
            store(target, source) if isinstance(target, FileTensor) else source.read_into(target)
        return
    with torch.cuda.stream(stream):
        for target, source in pairs:
            if isinstance(target, FileTensor):
                target.write(buffer_pool.empty(len(source), source.dtype, HOST, pinned=True).copy_(source))
            else:
                start_loading(target, source)
        stream.record_event().synchronize()


class _Offloaded:
    """What a checkpoint holds in place of one input. `earlier` has those that its forward pass offloaded before."""

    def __init__(self, tensor: Tensor, pages: list[Held], earlier: Sequence["weakref.ref[_Offloaded]"]) -> None:
        self.pages, self.earlier, self.position = pages, earlier, len(earlier)
        self.layout = tensor.shape, tensor.stride()
        # It shares the tensor's version counter, and none of its memory.
        self.witness, self.version = tensor.detach(), tensor._version
        self.witness.data = tensor.new_empty(0)
        self.kept: Tensor | None = None
        self.arriving: Transfer | None = None
        self.was_fetched = False


class ActivationOffload:
    def __init__(self, store: ActivationStore) -> None:
        self.store = store
        self._leaving: deque[Transfer] = deque()
        self._has_found = False

    @contextmanager
    def saving(self, others: saved_tensors_hooks) -> Iterator[None]:
        """Surround a forward pass. `others` get the tensors that aren't offloaded."""
        known, order = WeakTensorKeyDictionary(), list[weakref.ref[_Offloaded]]()

        def pack(tensor: Tensor) -> Any:
            if not _is_saved_by_checkpoint():
                return others.pack_hook(tensor)
            self._has_found = True
            if (flat := self._flattened(tensor)) is None:
                return others.pack_hook(tensor)
            if tensor in known:
                # What several blocks take, such as a mask or rotary angles, is in use throughout.
                if (first := known[tensor]()) is not None:
                    first.kept, first.was_fetched = tensor.detach(), True
                return others.pack_hook(tensor)
            # A copy has had a block's time, during which its tensor was in use anyway.
            self._settle(leave=1)
            pages, leaving = self.store.put(flat)
            self._leaving.append(leaving)
            order.append(weakref.ref(offloaded := _Offloaded(tensor, pages, order)))
            known[tensor] = order[-1]
            return offloaded

        def unpack(saved: Any) -> Tensor:
            return self._fetch(saved) if type(saved) is _Offloaded else others.unpack_hook(saved)

        try:
            with saved_tensors_hooks(pack, unpack):
                yield
        except BaseException:
            self._leaving.clear()
            raise
        self._settle(leave=0)
        if torch.is_grad_enabled() and not self._has_found:
            message = "offload_activations has found no checkpoint's input to offload. Add activation_checkpointing."
            notice(message, once=message)

    def _flattened(self, tensor: Tensor) -> Tensor | None:
        """None for a tensor that should stay. Autograd holds on to a leaf that gets a gradient."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or in_backward():
            return None
        if tensor.device != self.store.device or not tensor.is_floating_point() or tensor.nbytes < _SMALLEST:
            return None
        in_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        return in_order.view(-1) if in_order.is_contiguous() and not (tensor.is_leaf and tensor.requires_grad) else None

    def _settle(self, leave: int) -> None:
        while len(self._leaving) > leave:
            self._leaving.popleft().finish()

    def _fetch(self, saved: _Offloaded) -> Tensor:
        if saved.witness._version != saved.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a checkpoint's input of shape {tuple(saved.layout[0])}."
            )
        if saved.kept is not None:
            return saved.kept
        self._settle(leave=0)
        arriving, saved.arriving, saved.was_fetched = saved.arriving or self.store.get(saved.pages), None, True
        for reference in reversed(saved.earlier[: saved.position]):
            if (following := reference()) is not None and not following.was_fetched:
                following.arriving, following.was_fetched = self.store.get(following.pages), True
                break
        return arriving.finish().as_strided(*saved.layout)


def _is_saved_by_checkpoint() -> bool:
    """For a pack hook. What a checkpoint's own function saves goes to the checkpoint's hooks, or nowhere."""
    frame: Any = sys._getframe(2)
    if frame.f_globals.get("__name__") == "torch.autograd.function":
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"
