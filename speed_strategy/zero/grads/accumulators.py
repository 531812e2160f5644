"""The engine's hooks on autograd's gradient accumulators, and a check for user hooks there."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch.nn import Parameter

from speed_strategy.ops.core.stand_ins import as_they_are


class Accumulators:
    """Keeps the parameters' AccumulateGrad nodes alive, since autograd holds them weakly, and hooks them.

    The hooks run even if no gradient arrives through a node.
    """

    def __init__(self, params: Sequence[Parameter], after: Sequence[Callable[..., None]]) -> None:
        self.nodes = [accumulator_of(param) for param in params]
        self._hooks = [node.register_hook(hook) for node, hook in zip(self.nodes, after, strict=True)]
        self.has_prehooks = False
        # A node keeps all its hooks of one kind in one dict, which stays when it is empty.
        probes = [node.register_prehook(lambda _: None) for node in self.nodes]
        self._tables: list[Any] = [
            (before.hooks_dict_ref(), hook.hooks_dict_ref()) for before, hook in zip(probes, self._hooks, strict=True)
        ]
        for probe in probes:
            probe.remove()

    def add_prehooks(self, before: Sequence[Callable[..., None]]) -> None:
        self.has_prehooks = True
        self._hooks += [node.register_prehook(hook) for node, hook in zip(self.nodes, before, strict=True)]

    def hooked_by_others(self) -> list[int]:
        ours = 1 + self.has_prehooks
        if sum(map(len, chain.from_iterable(self._tables))) == ours * len(self._tables):
            return []
        return [index for index, (before, after) in enumerate(self._tables) if len(before) + len(after) > ours]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def accumulator_of(param: Parameter) -> torch.autograd.graph.Node:
    with as_they_are():
        trainable = param.requires_grad
        node = torch.autograd.graph.get_gradient_edge(param.requires_grad_()).node
        param.requires_grad_(trainable)
    return node
