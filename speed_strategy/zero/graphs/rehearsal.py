"""Watches an eager call of a block for anything that a replay would leave out."""

import os
import random
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speed_strategy._compat import TorchDispatchMode, tree_leaves
from speed_strategy.zero.graphs.calls import NotCapturable, compiled_name, is_library, is_repeatable, without_finalizers
from speed_strategy.zero.graphs.snapshot import Snapshot

_PLAIN = (Tensor, torch.nn.Parameter)
_WITHOUT_KERNELS = (torch.ops.aten.detach.default, torch.ops.aten.record_stream.default)
_WAITS = "it waits for the GPU, so its control flow or its shapes may depend on the data"
_READS = "it reads a tensor on the host"
_DRAWS = "it draws random numbers on the host"
# By the name of the function that is called.
_EFFECTS = {
    "synchronize": _WAITS,
    "_cuda_synchronize": _WAITS,
    # These two run no op for a tensor on the host.
    "tolist": _READS,
    "numpy": _READS,
    "_cuda_setStream": "it uses a stream of its own",
    "print": "it prints",
    "register_hook": "it puts a hook on a tensor",
    "retain_grad": "it retains a gradient",
}
_READ_ENVIRONMENT = os._Environ.__getitem__.__code__
_LIST_ENVIRONMENT = os._Environ.__iter__.__code__


class Rehearsal(TorchDispatchMode):
    """`ops` has what the call ran, and `problem` the first reason why it can't be captured.

    A `dry` one is an extra call before capture. It raises at a problem, and leaves the device's memory as it found it.
    """

    def __init__(self, snapshot: Snapshot, inputs: Sequence[Tensor], dry: bool) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.ops: list[Any] = []
        self.problem: str | None = None
        # By address: the memory that was there before the call, such as weights and buffers.
        self.read: dict[int, torch.UntypedStorage] = {}
        # Of those addresses, the ones that were used since this was last cleared.
        self.recent: set[int] = set()
        self._before: dict[int, torch.UntypedStorage] | None = {} if dry else None
        self._in_op = False
        self._made = set(map(_address, inputs))
        self._inputs = [(tensor, tensor._version) for tensor in inputs if not tensor.is_inference()]

    @contextmanager
    def watching(self) -> Iterator[None]:
        numpy_state, waits, caches = _numpy_state(), torch.cuda.get_sync_debug_mode(), torch.is_autocast_cache_enabled()
        with without_finalizers(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(waits or "warn")
            # A cast that an earlier call has left in the cache would be missing from the ops.
            torch.set_autocast_cache_enabled(False)
            try:
                with self:
                    sys.setprofile(self._see_call)
                    try:
                        yield
                    finally:
                        sys.setprofile(None)
            finally:
                torch.set_autocast_cache_enabled(caches)
                torch.cuda.set_sync_debug_mode(waits)
                for address, content in (self._before or {}).items():
                    self.read[address].copy_(content)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._note(_WAITS)
        if _numpy_state() != numpy_state:
            self._note(_DRAWS)
        if any(tensor._version != version for tensor, version in self._inputs):
            self._note("it changes an argument in place")
        if (changed := self.snapshot.change()) is not None:
            self._note(f"it changes {changed}")
        self._inputs = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITHOUT_KERNELS or func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        if "c10d" in func.namespace:
            self._note("it runs a collective")
        self.ops.append((func, [self._describe(leaf) for leaf in tree_leaves((args, kwargs))]))
        # What a custom op's kernel calls is its own affair, since the op's result follows from its arguments.
        self._in_op = True
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            self._in_op = False
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._made.update(address for tensor in made if (address := _address(tensor)) not in self.read)
        # Attention also returns its random state, which is on the host unless it is being captured.
        if made and not any(tensor.is_cuda or not tensor.numel() for tensor in made):
            self._note("it computes on the host")
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            self._note("it has a random generator of its own")
        if not isinstance(value, Tensor):
            return repr(value)
        address = _address(value)
        if address in self._made or not address:
            return value.shape
        if not value.is_cuda:
            self._note(_READS)
        self.recent.add(address)
        if address not in self.read:
            self.read[address] = value.untyped_storage()
            if self._before is not None:
                self._before[address] = value.untyped_storage().clone()
        return value.shape, address

    def _see_call(self, frame: FrameType, event: str, function: Any) -> None:
        """A profile function. An exception in one would end the user's call."""
        try:
            if event == "call":
                self._see_python_call(frame)
            elif event == "c_call":
                self._see_compiled_call(frame, function)
        except NotCapturable as refusal:
            self.problem = self.problem or str(refusal)

    def _see_python_call(self, frame: FrameType) -> None:
        if frame.f_code is _READ_ENVIRONMENT:
            if type(name := frame.f_locals["key"]) is str and _called_by_the_model(frame):
                self.snapshot.add_environment_variable(name)
        elif frame.f_code is _LIST_ENVIRONMENT and _called_by_the_model(frame):
            raise NotCapturable("it goes through all environment variables")
        elif not is_library(module := frame.f_globals.get("__name__")):
            self.snapshot.add_globals(frame)
        else:
            self._judge(f"{module}.{frame.f_code.co_name}", frame.f_back)

    def _see_compiled_call(self, caller: FrameType, function: Any) -> None:
        if isinstance(getattr(function, "__self__", None), random.Random):
            raise NotCapturable(_DRAWS)
        self._judge(compiled_name(function), caller)

    def _judge(self, name: str, caller: FrameType | None) -> None:
        if effect := _EFFECTS.get(name.rpartition(".")[2]):
            raise NotCapturable(effect)
        if caller and not (self._in_op or is_library(caller.f_globals.get("__name__")) or is_repeatable(name)):
            raise NotCapturable(f"it calls {name}, which a replay would leave out")

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem
        if self._before is not None:
            raise NotCapturable(self.problem)


def _called_by_the_model(frame: FrameType) -> bool:
    """Directly or through the standard library, and not by torch or by this package."""
    packages = (str(each.f_globals.get("__name__")).partition(".")[0] for each, _ in traceback.walk_stack(frame))
    return not is_library(next((name for name in packages if name not in sys.stdlib_module_names), None))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor) in _PLAIN and tensor.layout is torch.strided else 0


def _numpy_state() -> tuple[bytes, int]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2]
