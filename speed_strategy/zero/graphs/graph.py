"""Captures a block's two passes for one signature, and replays them under autograd."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from speed_strategy._compat import (
    DisableTorchFunctionSubclass,
    foreach_copy_,
    foreach_mul,
    get_current_graph_task_keep_graph,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    will_engine_execute_node,
)
from speed_strategy.zero.graphs.calls import NotCapturable, output_tensors, without_finalizers
from speed_strategy.zero.graphs.rehearsal import Rehearsal
from speed_strategy.zero.graphs.snapshot import as_stored
from speed_strategy.zero.params.split_parameter import SplitParameter, guard
from speed_strategy.zero.params.substitution import substituted


class _Passes:
    """Runs a block's forward and backward pass once, on tensors at fixed addresses, apart from the model's graph.

    The leaves are the block's arguments and then its parameters. Parameters have stand-ins on the same memory. Their
    own gradient accumulators belong to the engine, and to a stream that a capture may not touch.
    """

    def __init__(self, block: nn.Module, inputs: Sequence[Tensor], params: Sequence[Parameter]) -> None:
        self._block = block
        self._halves: list[list[Tensor]] = [[] for _ in range(len(inputs) + len(params))]
        self._stand_ins = {param: _stand_in(param) for param in params}
        self._leaves = [*(each.detach().requires_grad_(each.requires_grad) for each in inputs)]
        self._leaves += self._stand_ins.values()
        self._edges = {index: get_gradient_edge(leaf) for index, leaf in enumerate(self._leaves) if leaf.requires_grad}
        for (param, stand_in), taken in zip(self._stand_ins.items(), self._halves[len(inputs) :], strict=True):
            if isinstance(param, SplitParameter):
                own: Any = {"take_gradient": partial(_take, taken), "restore": _refuse, "await_update": lambda: None}
                own["gradient_space"] = lambda numel: None
                guard({stand_in: replace(param._split, **own)})

    def forward(self, args: tuple, kwargs: dict[str, Any], given: Sequence[Tensor]) -> None:
        """The tensors in the arguments are `given`, and the inputs take their places."""
        inputs = dict(zip(map(id, given), self._leaves, strict=False))
        args, kwargs = tree_map_only(Tensor, lambda tensor: inputs[id(tensor)], (args, kwargs))
        with substituted(self._block, self._stand_ins):
            self.results, self.structure = tree_flatten(self._block._call_impl(*args, **kwargs))
        self.outputs = list(output_tensors(self.results))
        self.reached = [self._leaves_under(output) for output in self.outputs]

    def backward(self, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Each leaf's gradient. A split weight that is used once has it in 16 bits."""
        pairs = [(out, grad) for out, grad in zip(self.outputs, grad_outputs, strict=True) if grad is not None]
        # Retained, so that backward's temporaries don't take the saved tensors' memory, and it can be replayed twice.
        with torch.autocast("cuda", enabled=False), torch.autograd.set_multithreading_enabled(False):
            edges = [*self._edges.values()]
            outputs, upstream = zip(*pairs, strict=True)
            grads = torch.autograd.grad(outputs, edges, upstream, retain_graph=True, allow_unused=True)
        for index, grad in zip(self._edges, grads, strict=True):
            self._halves[index] += [] if grad is None else [grad]
        return [_total(parts) for parts in self._halves]

    def _leaves_under(self, output: Tensor) -> set[int]:
        indices = {edge.node: index for index, edge in self._edges.items()}
        found: set[int] = set()
        # For a custom function's output, newer versions of `get_gradient_edge` run an op that the rehearsal didn't.
        nodes: list[Any] = [output.grad_fn or get_gradient_edge(output).node] if output.requires_grad else []
        seen = set(nodes)
        for node in nodes:
            if node.name() == "torch::autograd::AccumulateGrad":
                if node not in indices:
                    raise NotCapturable("it uses a tensor that needs a gradient, and is no argument or parameter of it")
                found.add(indices[node])
            following = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= following
            nodes += following
        return found


def _stand_in(param: Parameter) -> Parameter:
    if type(param) is SplitParameter:
        return Parameter(param._split.half.new_empty((), dtype=param.dtype).expand(param.shape), param.requires_grad)
    if type(param) is not Parameter:
        raise NotCapturable(f"one of its weights is a {type(param).__name__}")
    return Parameter(param.data, param.requires_grad)


def _take(taken: list[Tensor], grad: Tensor) -> bool:
    taken.append(grad)
    return True


def _refuse(use: str) -> NoReturn:
    raise NotCapturable(f"it needs a weight in fp32, for {use}")


def _total(parts: list[Tensor]) -> Tensor | None:
    if any(part.layout is not torch.strided for part in parts):
        raise NotCapturable("it has a sparse gradient")
    return sum(parts[1:], parts[0].float()) if len(parts) > 1 else next(iter(parts), None)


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
                self._run_dry(_Passes(self._block, inputs, self._params), args, kwargs, given, stream.device)
                passes = _Passes(self._block, inputs, self._params)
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
        self, passes: _Passes, args: tuple, kwargs: dict[str, Any], given: Sequence[Tensor], device: torch.device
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
