"""Captures a block's two passes for one signature, and replays them under autograd."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import (
    DisableTorchFunctionSubclass,
    foreach_copy_,
    foreach_mul,
    get_current_graph_task_keep_graph,
    tree_unflatten,
    will_engine_execute_node,
)
from speed_strategy.zero.graphs.calls import NotCapturable, without_finalizers
from speed_strategy.zero.graphs.passes import Passes
from speed_strategy.zero.graphs.rehearsal import Rehearsal
from speed_strategy.zero.graphs.snapshot import as_stored
from speed_strategy.zero.params.split_parameter import SplitParameter


class _Lease:
    """Lives for as long as a backward pass may need the activations that a replay has left in the graph's memory."""


class Graph:
    """A block's captured passes, in a memory pool of their own so that blocks may run in any order.

    All that it returns is a copy.
    """

    def __init__(self, block: nn.Module, rehearsal: Rehearsal) -> None:
        self._block, self._rehearsed_ops, self.snapshot = block, rehearsal.ops, rehearsal.snapshot
        self._params = list(block.parameters())
        self._splits = [param._split for param in self._params if type(param) is SplitParameter]
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self._lease: Any = lambda: None

    @property
    def busy(self) -> bool:
        return self._lease() is not None

    def capture(self, args: tuple, kwargs: dict[str, Any], given: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        self._await_weights()
        self._inputs = [tensor.detach().clone() for tensor in given]
        inputs = [own.detach().requires_grad_(t.requires_grad) for own, t in zip(self._inputs, given, strict=True)]
        current, caches = torch.cuda.current_stream(stream.device), torch.is_autocast_cache_enabled()
        stream.wait_stream(current)
        try:
            with without_finalizers(), torch.cuda.stream(stream):
                self._run_dry(Passes(self._block, inputs, self._params), args, kwargs, given, stream.device)
                passes = Passes(self._block, inputs, self._params)
                torch.set_autocast_cache_enabled(False)
                # The graph's pool can't use what eager calls have left in the cache, and a capture can't free it.
                torch.cuda.empty_cache()
                with _capturing(self._forward, None):
                    passes.forward(args, kwargs, given)
                grads: list[Tensor | None] = []
                if any(passes.reached):
                    with _capturing(self._backward, self._forward.pool()):
                        grads = passes.backward(self._grad_outputs)
        finally:
            torch.set_autocast_cache_enabled(caches)
            current.wait_stream(stream)
        self._results = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in passes.results]
        self._outputs = [leaf for leaf in self._results if isinstance(leaf, Tensor)]
        self._structure, self._reached = passes.structure, passes.reached
        # One launch copies all that have one dtype.
        self._grads: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, grad in enumerate(grads):
            if grad is not None:
                self._grads[grad.dtype][index] = grad

    def _run_dry(
        self, passes: Passes, args: tuple, kwargs: dict[str, Any], given: Sequence[Tensor], device: torch.device
    ) -> None:
        """Loads every kernel, and finds what would break a capture, from which torch doesn't recover."""
        rehearsal = Rehearsal(self.snapshot, self._inputs, dry=True)
        with torch.random.fork_rng(devices=[device]), rehearsal.watching():
            passes.forward(args, kwargs, given)
            if rehearsal.ops != self._rehearsed_ops:
                raise NotCapturable("it runs other ops, or with other numbers, from one call to the next")
            self._grad_outputs = [torch.zeros_like(out) if out.requires_grad else None for out in passes.outputs]
            rehearsal.recent.clear()
            if any(passes.reached):
                passes.backward(self._grad_outputs)
        if rehearsal.problem is not None:
            raise NotCapturable(rehearsal.problem)
        self._read = rehearsal.read
        weights = map(as_stored, self._params)
        self._read_in_backward = [each for each in weights if each.untyped_storage().data_ptr() in rehearsal.recent]

    def __call__(self, given: Sequence[Tensor]) -> Any:
        self._await_weights()
        with DisableTorchFunctionSubclass():
            outputs = iter(_Replay.apply(self, *given, *self._params))
        leaves = [next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in self._results]
        return tree_unflatten(leaves, self._structure)

    def release(self) -> None:
        self._forward.reset()
        self._backward.reset()

    def _await_weights(self) -> None:
        for split in self._splits:
            split.await_update()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, *leaves: Tensor) -> tuple[Tensor, ...]:
        if graph._inputs:
            foreach_copy_(graph._inputs, leaves[: len(graph._inputs)])
        graph._forward.replay()
        outputs = [output.clone() for output in graph._outputs]
        ctx.graph, ctx.lease = graph, _Lease()
        graph._lease = weakref.ref(ctx.lease)
        ctx.save_for_backward(*graph._read_in_backward)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[out for out, under in zip(outputs, graph._reached, strict=True) if not under])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        graph: Graph = ctx.graph
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True has reached a block that runs as a CUDA graph, whose backward pass can't be "
                "differentiated again. Pass cuda_graphs=False."
            )
        ctx.saved_tensors  # noqa: B018 (As in an eager call, this raises if a weight has changed since forward.)
        if ctx.lease is None:
            raise RuntimeError("Trying to backward through a block a second time. Pass retain_graph=True the first.")
        reached: set[int] = set()
        for own, grad, under in zip(graph._grad_outputs, grad_outputs, graph._reached, strict=True):
            if own is not None:
                own.zero_() if grad is None else own.copy_(grad)
                reached |= set() if grad is None else under
        graph._backward.replay()
        if not get_current_graph_task_keep_graph():
            ctx.lease = None

        leaves, edges = [*graph._inputs, *graph._params], ctx.next_functions
        grads: list[Tensor | None] = [None] * len(leaves)
        for alike in graph._grads.values():
            for index, grad in zip(alike, foreach_mul([*alike.values()], 1), strict=True):
                if index in reached and not _taken_by_engine(leaves[index], grad, edges[index][0]):
                    grads[index] = grad
        return None, *grads


def _taken_by_engine(leaf: Tensor, grad: Tensor, accumulator: Any) -> bool:
    """As in `UseValue`, a split weight's 16-bit gradient bypasses autograd."""
    if type(leaf) is not SplitParameter or grad.itemsize > 2:
        return False
    # backward(inputs=...) may have left this weight out.
    return not will_engine_execute_node(accumulator) or leaf._split.take_gradient(grad)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this keeps the current stream, and tells a refusal from a broken capture."""
    # Other threads go on pinning batches and polling collectives.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        yield
    except RuntimeError as error:
        raise NotCapturable(f"its capture raised {str(error).partition(chr(10))[0]!r}") from error
    finally:
        try:
            graph.capture_end()
        except RuntimeError as error:
            raise RuntimeError("A block makes a CUDA call that no graph can hold. Pass cuda_graphs=False.") from error
