"""Works out an op's launches once for each layout of its tensors. Later calls only fill in the addresses."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd, prod
from operator import add, itemgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from speed_strategy._compat import (
    TensorGuards,
    cuda_current_device,
    empty_strided_cpu,
    empty_strided_cuda,
    len_torch_dispatch_stack,
    profiler_enabled,
)
from speed_strategy.ops.backend import Op
from speed_strategy.ops.core.pages import LARGEST_BLOCK, on_huge_pages
from speed_strategy.ops.native.interface import ALIGNMENT

# A model needs about a dozen for each shape of batch. Starting afresh costs it one slower call for each.
_MOST_PLANS = 1024
# For one shape of the first tensor. They differ in strides, dtypes, or the other tensors' shapes.
_MOST_LAYOUTS = 16

_plans: dict[tuple, list["_Replay"]] = {}
_address = Tensor.data_ptr


class Workspace(ctypes.c_void_p):
    """A kernel's pointer to temporary fp32 memory, such as for partial sums: `parts` for each element of `result`."""

    def __init__(self, result: Tensor, parts: int) -> None:
        super().__init__()
        self.numel, self.device = parts * result.numel(), result.device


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
    workspaces: Sequence[Workspace] = ()

    def run(self) -> "Plan":
        held = []
        for workspace in self.workspaces:
            held.append(torch.empty(workspace.numel, dtype=torch.float32, device=workspace.device))
            workspace.value = held[-1].data_ptr()
        for launch in self.launches:
            launch()
        return self


class _Replay(NamedTuple):
    """A plan, the calls that it suits, and where such a call's addresses and results come from."""

    # Takes the tensors that aren't None from the arguments.
    given: Callable[[tuple], Sequence[Tensor]]
    suits: Callable[..., bool]
    # Each one's distance from an aligned address, or None if all are aligned.
    skew: list[int] | None
    # The GPU that must be the current one for the allocators, if any.
    gpu: int | None
    allocators: list[Callable[[], Tensor]]
    workspaces: list[tuple[Workspace, Callable[[], Tensor]]]
    # Takes the results from the new tensors, of which the last is None.
    results: Callable[[list], Any]
    # Takes the kernel's addresses from those of the given and the new tensors, which follow a zero. It is None if the
    # kernel needs copies.
    sources: Callable[[list[int]], Any] | None
    offsets: list[int] | None
    plan: Plan


class Planned:
    """Runs an op whose arguments are some tensors and then hashable options.

    Args:
        op: Its launch code returns the `Plan` that it has run. That may depend on the options and on the tensors'
            dtypes, shapes, strides and alignment, and on nothing else.
        tensors: How many of the arguments are tensors or None. The first is a tensor.
        outputs: Takes the arguments, and returns the results unwritten: one tensor, or a tuple of tensors and Nones.
        arrange: Takes those tensors, the results and the options, and returns the op's arguments. The first of them has
            the kernel's tensors: views of the others, or copies of inputs that the kernel can't read as they are.
        sources: For each of the kernel's tensors, the position of the tensor or result that it is made from, or None.
            By default they are in the same order.
    """

    def __init__(
        self,
        op: Op,
        tensors: int,
        outputs: Callable[..., Any],
        arrange: Callable[..., tuple],
        sources: Sequence[int | None] | None = None,
    ) -> None:
        self._op, self._tensors, self._outputs, self._arrange, self._sources = op, tensors, outputs, arrange, sources

    def __call__(self, *arguments: Any) -> Any:
        """For an op's kernel, whose tensors are ordinary ones."""
        results = self.replay(arguments, in_kernel=True)
        return self._plan(arguments) if results is None else results

    def replay(self, arguments: tuple, in_kernel: bool = False) -> Any:
        """The results, or None unless this thread has run the op on such tensors and nothing needs to see the call.

        It is safe for any dense tensors, since a plan's guard covers their types and all their dispatch keys.
        """
        # A dispatch mode has to see the same ops in every call, and a replay's allocations bypass the dispatcher.
        if len_torch_dispatch_stack() or (not in_kernel and (profiler_enabled() or forward_ad._current_level >= 0)):
            return None
        key = self._key(arguments)
        for given, suits, skew, gpu, allocators, workspaces, results, sources, offsets, plan in _plans.get(key, ()):
            if not suits(*(tensors := given(arguments))) or (gpu is not None and gpu != cuda_current_device()):
                continue
            addresses = [0, *map(_address, tensors)]
            if skew != (None if gcd(ALIGNMENT, *addresses) == ALIGNMENT else _skew(addresses)):
                continue
            made: list[Any] = []
            for allocate in allocators:
                made.append(tensor := allocate())
                addresses.append(_address(tensor))
            for workspace, allocate in workspaces:
                made.append(tensor := allocate())
                workspace.value = _address(tensor)
            made.append(None)
            if sources is None:
                copies = self._arranged(arguments, results(made))[0]
                plan.struct[plan.addresses] = [0 if copy is None else _address(copy) for copy in copies]
            elif offsets is None:
                plan.struct[plan.addresses] = sources(addresses)
            else:
                plan.struct[plan.addresses] = [*map(add, sources(addresses), offsets)]
            for launch in plan.launches:
                launch()
            return results(made)
        return None

    def _key(self, arguments: tuple) -> tuple:
        # A plan's struct is written in place, and a launch releases the GIL, so each thread has plans of its own.
        count = self._tensors
        return self, get_ident(), arguments[0].shape, arguments[count:], *map(type, arguments[:count])

    def _arranged(self, arguments: tuple, results: Any) -> tuple:
        return self._arrange(*arguments[: self._tensors], *_listed(results), *arguments[self._tensors :])

    def _plan(self, arguments: tuple) -> Any:
        results = self._outputs(*arguments)
        arranged = self._arranged(arguments, results)
        if (plan := self._op.run(arguments[0].device, *arranged)) is not None and not len_torch_dispatch_stack():
            key, replay = self._key(arguments), self._replay_of(plan, arguments[: self._tensors], results, arranged[0])
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            _plans[key] = [replay, *_plans.get(key, ())][:_MOST_LAYOUTS]
        return results

    def _replay_of(self, plan: Plan, inputs: tuple, results: Any, kernels: Sequence[Tensor | None]) -> _Replay:
        known = [*inputs, *_listed(results)]
        present = [index for index, tensor in enumerate(known) if tensor is not None]
        given = [index for index in present if index < len(inputs)]
        made = present[len(given) :]
        positions, offsets, copies = [], [], False
        for tensor, source in zip(kernels, self._sources or range(len(kernels)), strict=True):
            positions.append(0 if tensor is None else 1 + present.index(source))  # type: ignore[arg-type]
            origin: Any = None if tensor is None else known[source]  # type: ignore[index]
            offsets.append(0 if tensor is None else _address(tensor) - _address(origin))
            copies |= tensor is not None and tensor.untyped_storage() is not origin.untyped_storage()
        places = [made.index(index) if index in made else -1 for index in range(len(inputs), len(known))]
        skew = _skew([0, *(_address(known[index]) for index in given)])
        device = inputs[0].device
        gpu = device.index if device.type == "cuda" and device.index == cuda_current_device() else None

        def allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
            """All but the last skip torch's dispatcher, which is half of the cost."""
            if device.type == "cpu" and prod(shape) * dtype.itemsize >= LARGEST_BLOCK:
                return lambda: on_huge_pages(empty_strided_cpu(shape, strides, dtype))
            if gpu is not None or device.type == "cpu":
                return partial(empty_strided_cpu if gpu is None else empty_strided_cuda, shape, strides, dtype)
            return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)

        return _Replay(
            given=_taking(given),
            suits=guard_for(*(known[index] for index in given)),
            skew=skew if any(skew) else None,
            gpu=gpu,
            allocators=[allocator(tuple(each.shape), each.stride(), each.dtype) for each in (known[i] for i in made)],
            workspaces=[(each, allocator((each.numel,), (1,), torch.float32)) for each in plan.workspaces],
            results=_taking(places) if isinstance(results, tuple) else itemgetter(0),
            sources=None if copies else _taking(positions),
            offsets=offsets if any(offsets) else None,
            plan=plan,
        )


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """Tells in one call whether other tensors, none of them given twice, are like these in all but their values.

    That covers types, dtypes, devices, shapes, strides and `requires_grad`, and the dispatch keys of the tensors and of
    the thread, which show autocast, tracers and torch.func. It doesn't cover dispatch modes, or autocast's dtype.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _listed(results: Any) -> tuple:
    return results if isinstance(results, tuple) else (results,)


def _skew(addresses: list[int]) -> list[int]:
    return [address % ALIGNMENT for address in addresses]


def _taking(positions: Sequence[int]) -> Callable[[Any], Any]:
    """Like `itemgetter`, but its result is a tuple however many there are."""
    return itemgetter(*positions) if len(positions) > 1 else lambda items: (items[positions[0]],) if positions else ()
