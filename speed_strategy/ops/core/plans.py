"""Works out an op's launches once for each layout of its tensors. Later calls only fill in the addresses."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.backend import Op
from speed_strategy.ops.native.interface import ALIGNMENT

# A model needs about a dozen for each shape of batch. Starting afresh costs it one slower call for each.
_MOST_PLANS = 1024

_plans: dict[tuple, "Plan"] = {}


class Workspace(ctypes.c_void_p):
    """A kernel's pointer to temporary fp32 memory, such as for partial sums: `parts` for each element of `result`."""

    def __init__(self, result: Tensor, parts: int) -> None:
        super().__init__()
        self._numel, self._device = parts * result.numel(), result.device

    def allocate(self) -> Tensor:
        memory = torch.empty(self._numel, dtype=torch.float32, device=self._device)
        self.value = memory.data_ptr()
        return memory


@dataclass(frozen=True)
class Plan:
    """An op's launches. It holds no tensor and no stream, so it suits any call whose tensors are laid out alike.

    Attributes:
        struct: The argument that describes the tensors. It has their addresses at `addresses`.
        launches: From the `prepare` of a CPU kernel or a CUDA module.
        workspaces: Those of their arguments that need new memory for each run.
    """

    struct: ctypes.Array
    addresses: slice
    launches: Sequence[Callable[[], None]]
    workspaces: Sequence[Workspace | None] = ()

    def run(self) -> "Plan":
        held = []
        for workspace in self.workspaces:
            if workspace is not None:
                held.append(workspace.allocate())
        for launch in self.launches:
            launch()
        return self


def planned(op: Op, arrange: Callable[..., Sequence[Tensor | None]]) -> Callable[..., None]:
    """A function of a tuple of tensors and then hashable options, which runs `op` on them.

    Args:
        op: Its launch code returns the `Plan` that it has run. That may depend on the options and on the tensors'
            dtypes, shapes, strides and alignment, and on nothing else.
        arrange: Takes the tensors and returns the op's first argument, with views or copies of the inputs that the
            kernels can't read as they are.
    """

    def run(tensors: Sequence[Any], *options: Any) -> None:
        # A plan's struct is written in place, and a launch releases the GIL, so each thread has plans of its own.
        layout, addresses = [op, threading.get_ident(), tensors[0].device, options], []
        for tensor in tensors:
            if tensor is None:
                layout.append(None)
                addresses.append(0)
            else:
                address = tensor.data_ptr()
                layout += (tensor.dtype, tensor.shape, tensor.stride(), address % ALIGNMENT)
                addresses.append(address)
        key = tuple(layout)
        if (plan := _plans.get(key)) is not None:
            plan.struct[plan.addresses] = addresses
            plan.run()
            return

        arranged = arrange(*tensors)
        if [0 if tensor is None else tensor.data_ptr() for tensor in arranged] != addresses:
            # Some had to be copied, as they will on every call. The plan is for the copies.
            run(arranged, *options)
        elif (plan := op.run(tensors[0].device, arranged, *options)) is not None:
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = plan

    return run
