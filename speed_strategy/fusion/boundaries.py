"""Joins the residual add that ends one block with the norm that starts the next.

The first block runs both in one kernel, and returns the sum with the norm attached. The second takes the norm from
there. The gradient of that sum then lacks the part that comes through the norm, so nothing else may see it: the blocks
must be called, without hooks or wrappers, by a loop that only hands each one's result to the next.

    for block in self.blocks:
        hidden = block(hidden, ...)
"""

import ast
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from types import CodeType
from typing import Any

from torch import Tensor, nn

from speed_strategy.fusion.norms import Norm
from speed_strategy.fusion.patch import unobserved
from speed_strategy.fusion.rewriting import definition, mentions

_NORMED = "_speed_normed"
# What may lie between the loop and a block's forward. Checkpointing, for one, may not.
_PASSING_ON = ("speed_strategy.fusion.", "torch.nn.modules.module", "transformers.")


@dataclass(frozen=True)
class _Loop:
    code: CodeType
    lines: range
    # Gives the end of the slice, if the loop takes one, from the module that has the loop.
    end: Callable[[nn.Module], Any] | None


class Stack:
    """A module's list of blocks, and its loop over them. It keeps neither alive, since each block refers to it."""

    def __init__(self, parent: nn.Module, name: str, loop: _Loop) -> None:
        self._parent, self._name, self.loop = weakref.ref(parent), name, loop
        self.boundaries: weakref.WeakValueDictionary[int, Boundary] = weakref.WeakValueDictionary()

    def after(self, block: nn.Module) -> "Boundary | None":
        """That of the block that the loop calls next. The list may have changed since it was fused."""
        parent: Any = self._parent()
        if parent is None or type(blocks := parent._modules.get(self._name)) is not nn.ModuleList:
            return None
        called = [*blocks._modules.values()][: self.loop.end and self.loop.end(parent)]
        if called.count(block) != 1 or called[-1] is block:
            return None
        return self.boundaries.get(id(called[called.index(block) + 1]))


def find_stacks(model: nn.Module) -> Iterator[tuple[nn.Module, Stack]]:
    """Each block that such a loop runs."""
    for parent in model.modules():
        for name, blocks in parent._modules.items():
            if type(blocks) is nn.ModuleList and not isinstance(parent, nn.ModuleList):
                code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
                if code is not None and (loop := _find_loop(code, code.co_filename, name)):
                    yield from dict.fromkeys(blocks, Stack(parent, name, loop)).items()


@functools.cache
def _find_loop(code: CodeType, file: str, name: str) -> _Loop | None:
    """`file` is for the cache, since code from two files may be equal."""
    if name not in code.co_names or (found := definition(code)) is None:
        return None
    this = found[1].args.args[0].arg
    blocks = rf"{this}\.{name}(?:\[:{this}\.([\w.]+)\])?"
    for loop in ast.walk(found[1]):
        match loop:
            case ast.For(
                target=ast.Name(block) | ast.Tuple([ast.Name(), ast.Name(block)]),
                body=[ast.Assign([ast.Name(result)], ast.Call(ast.Name(called), [ast.Name(given), *_]) as call)],
            ) if called == block and given == result and mentions(call, result) == 1:
                source = ast.unparse(loop.iter)
                iterates = re.fullmatch(blocks, source) or re.fullmatch(rf"enumerate\({blocks}\)", source)
                # No other code may run between two blocks.
                if iterates and sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1:
                    lines = range(call.lineno, (call.end_lineno or call.lineno) + 1)
                    return _Loop(code, lines, attrgetter(iterates[1]) if iterates[1] else None)
    return None


class Boundary:
    """A block's start and end. `name` is that of its first norm."""

    def __init__(self, block: nn.Module, name: str, norm: Norm, stack: Stack | None) -> None:
        self._block, self._name, self._norm, self._stack = block, name, norm, stack
        if stack is not None:
            stack.boundaries[id(block)] = self
        # How far up the loop's frame was when it last called this block, and at which instruction.
        self._depth, self._instruction = 0, -1

    def enter(self, module: nn.Module, input: Any) -> tuple[Any, Any]:
        """`module(input)`, and the input for the residual stream to go on from."""
        ready = input.__dict__.pop(_NORMED, None) if type(input) is Tensor else None
        if ready is not None and ready[0] is module and self._is_called_by_the_loop():
            return ready[1], input
        return self._norm.of_branch(module, input)

    def leave(self, first: Any, second: Any) -> Any:
        """`first + second`."""
        following = None if self._stack is None else self._stack.after(self._block)
        if following is None or not unobserved(self._block, following._block) or not self._is_called_by_the_loop():
            return first + second
        # Compiling, checkpointing and CUDA graphs all put their call there.
        wrapped = "_compiled_call_impl" in following._block.__dict__
        module = following._block._modules.get(following._name)
        if wrapped or (results := following._norm.fused_sum(module, first, second)) is None:
            return first + second
        normed, total = results
        total.__dict__[_NORMED] = module, normed
        return total

    def _is_called_by_the_loop(self) -> bool:
        """For `enter` and `leave`. Callers needn't be walked again if they are as many, and end at the same place."""
        if self._stack is None:
            return False
        loop = self._stack.loop
        try:
            frame: Any = sys._getframe(self._depth)
        except ValueError:
            frame = sys._getframe()
        if frame.f_code is loop.code and frame.f_lasti == self._instruction:
            return True
        frame, depth = sys._getframe(3), 3
        while frame is not None and frame.f_code is not loop.code:
            if not frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
                return False
            frame, depth = frame.f_back, depth + 1
        if frame is None or frame.f_lineno not in loop.lines:
            return False
        self._depth, self._instruction = depth, frame.f_lasti
        return True
