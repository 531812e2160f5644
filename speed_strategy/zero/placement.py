"""Where a rank keeps its shares: on its device, in host memory, or in a file."""

from dataclasses import dataclass

import torch
from torch import Tensor

from speed_strategy.config import SpeedConfig
from speed_strategy.zero import buffers
from speed_strategy.zero.disk import Disk, FileTensor
from speed_strategy.zero.streams import beside_compute

HOST = torch.device("cpu")

# A flat tensor, wherever it is kept. Slices of it are views.
Held = Tensor | FileTensor


@dataclass(frozen=True)
class Memory:
    device: torch.device
    pinned: bool = False

    def zeros(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(numel, dtype=dtype, device=self.device, pin_memory=self.pinned)


Place = Memory | Disk


def offloads(config: SpeedConfig, device: torch.device) -> bool:
    """Whether the offload options move anything. A CPU rank's memory is the host's already."""
    return config.nvme_path is not None or device.type != "cpu"


class Placement:
    """`state` holds the optimizers' state and the masters' extras; `shares`, sharded weights and gradients."""

    def __init__(self, config: SpeedConfig, device: torch.device, bytes_offloaded: int) -> None:
        self.offloads_state = bool(config.offload_optimizer) and offloads(config, device)
        self.offloads_shares = bool(config.offload_parameters) and offloads(config, device)
        disk = None if config.nvme_path is None else Disk(config.nvme_path, bytes_offloaded)
        # Only the CPU reads the state, and torch rounds each pinned allocation up to a power of two.
        self.state: Place = (disk or Memory(HOST)) if self.offloads_state else Memory(device)
        self.shares: Place = (disk or Memory(HOST, pinned=True)) if self.offloads_shares else Memory(device)
        self.stores = Stores()


class Stores:
    """Writes shares from a GPU to the host while the GPU computes on. One write is under way at a time."""

    def __init__(self) -> None:
        self._pending: tuple[torch.cuda.Event, Held, Tensor, Tensor] | None = None

    def start(self, held: Held, values: Tensor) -> None:
        self.finish()
        if not values.is_cuda or is_on(held, values.device):
            store(held, values)
            return
        staged = held if isinstance(held, Tensor) else buffers.empty(values.numel(), values.dtype, HOST, pinned=True)
        with beside_compute(values.device, "to host") as copied:
            staged.copy_(values, non_blocking=True)
        # `values` is kept so that its memory isn't used again before the copy has run.
        self._pending = copied[0], held, staged, values

    def finish(self) -> None:
        if self._pending is not None:
            (copied, held, staged, _), self._pending = self._pending, None
            copied.synchronize()
            store(held, staged)


def is_on(held: Held, device: torch.device) -> bool:
    return isinstance(held, Tensor) and held.device == device


def load(held: Held, device: torch.device) -> Tensor:
    """The tensor itself if it is on that device, or else a copy."""
    if isinstance(held, Tensor):
        return held.to(device)
    values = buffers.empty(held.numel(), held.dtype, HOST, pinned=device.type == "cuda")
    held.read_into(values)
    return values.to(device)


def load_into(out: Tensor, held: Held) -> None:
    if isinstance(held, FileTensor) and out.is_cpu:
        held.read_into(out)
    else:
        out.copy_(held if isinstance(held, Tensor) else load(held, HOST))


def start_loading(out: Tensor, held: Held) -> None:
    """As `load_into`, without waiting for a GPU. The host must not write to `held` before the copy has run."""
    if isinstance(held, FileTensor):
        held.read_into(staged := buffers.empty(held.numel(), held.dtype, HOST, pinned=out.is_cuda))
        held = staged
    out.copy_(held, non_blocking=True)


def store(held: Held, values: Tensor) -> None:
    """Nothing to do if `values` is what `load` gave for a tensor that was already in place."""
    if isinstance(held, FileTensor):
        held.write(values.to(HOST))
    elif values is not held:
        held.copy_(values)


def put(place: Place, values: Tensor) -> Held:
    held = place.zeros(values.numel(), values.dtype)
    store(held, values)
    return held
