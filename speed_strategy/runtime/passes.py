"""Follows the passes of a script that calls `loss.backward()` itself, so that only autograd's hooks see them."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import execution_engine, is_checkpoint_valid, tree_leaves
from speed_strategy.fusion.logits.lazy import source_of
from speed_strategy.zero.engine import Engine


def differentiable(output: Any) -> list[Tensor]:
    """The tensors in a model's output that a backward pass can come through."""
    tensors = (source_of(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.grad_fn is not None]


class Passes:
    """A pass begins at a model's output, or else at the first weight that it reaches, as a gradient penalty's does."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        # Models with a forward pass outside `no_sync` that backward has yet to come through.
        self._due: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # As under DDP, only a forward pass through a model that was set up makes the ranks wait for each other.
        self._armed = False
        self._current: ExitStack | None = None

    @property
    def _engine(self) -> Engine:
        assert self.engine is not None
        return self.engine

    def follow(self, engine: Engine | None) -> None:
        """Call this again wherever the engine may have planned anew."""
        self.engine = engine
        if engine is not None:
            engine.partition.reducer.watch_arrivals(self._at_weight)

    def stop_waiting(self) -> None:
        """Call once this rank has joined other ranks' pass, which takes the place of its own."""
        self._due.clear()
        self._armed = False

    def before_forward(self) -> ExitStack:
        """Close the result after the forward pass."""
        stack = ExitStack()
        if torch.is_grad_enabled() and self._current is None:
            stack.enter_context(self._engine.forward())
        return stack

    def after_forward(self, model: nn.Module, output: Any, synchronises: bool) -> None:
        if not torch.is_grad_enabled() or self._current is not None:
            return
        if any(param.requires_grad for param in model.parameters()):
            self._armed = True
            self._due |= [model] if synchronises else []
            for tensor in differentiable(output):
                tensor.register_hook(partial(self._at_output, model, synchronises))

    def _at_output(self, model: nn.Module, synchronises: bool, _: Tensor) -> None:
        # False under autograd.grad, which reduces nothing, and under backward(inputs=), which begins at a weight.
        if is_checkpoint_valid() and self.engine is not None:
            self._begin(synchronises or bool(self._due))
            self._due.discard(model)

    def _at_weight(self) -> None:
        if self.engine is not None and not self.engine.partition.reduces:
            self._begin(True)
        elif self.engine is not None and (self._armed or self._due):
            self._begin(bool(self._due))

    def _begin(self, last: bool) -> None:
        if self._current is not None:
            return
        self._engine.reduce_this_pass(last)
        current = self._current = ExitStack()
        if (gatherer := self._engine.partition.gatherer) is not None:
            current.enter_context(gatherer.in_training())
        end: Callable[[], None] = partial(self._end, current)
        execution_engine.queue_callback(end)
        # Autograd drops its callbacks, uncalled, when a pass fails.
        weakref.finalize(end, self._abandon, current).atexit = False

    def _end(self, current: ExitStack) -> None:
        self._current, self._armed = None, False
        with current:
            self._engine.partition.rest()

    def _abandon(self, current: ExitStack) -> None:
        if self._current is current:
            self._current = None
            with current:
                self._engine.partition.reducer.abandon()
