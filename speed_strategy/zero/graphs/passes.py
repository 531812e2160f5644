"""Runs a block's forward and backward pass on tensors at fixed addresses, apart from the model's autograd graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from speed_strategy._compat import tree_flatten, tree_map_only
from speed_strategy.zero.graphs.calls import NotCapturable, output_tensors
from speed_strategy.zero.params.split_parameter import SplitParameter, guard
from speed_strategy.zero.params.substitution import substituted


class Passes:
    """Runs once. The leaves are the block's arguments and then its parameters.

    Parameters have stand-ins on the same memory. Their own gradient accumulators belong to the engine, and to a stream
    that a capture may not touch.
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
