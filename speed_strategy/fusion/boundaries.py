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
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
class Stack:
    """A list of blocks, and the code and the lines of the loop that runs it."""

    blocks: nn.ModuleList
    loop: CodeType
    lines: range


def find_stacks(model: nn.Module) -> Iterator[tuple[nn.Module, Stack]]:
    """Each block that such a loop runs."""
    for parent in model.modules():
        for name, blocks in parent._modules.items():
            if type(blocks) is nn.ModuleList and not isinstance(parent, nn.ModuleList):
                code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
                if code is not None and (lines := _find_loop(code, code.co_filename, name)):
                    yield from dict.fromkeys(blocks, Stack(blocks, code, lines)).items()


@functools.cache
def _find_loop(code: CodeType, file: str, name: str) -> range | None:
    """`file` is for the cache, since code from two files may be equal."""
    if name not in code.co_names or (found := definition(code)) is None:
        return None
    for loop in ast.walk(found[1]):
        match loop:
            case ast.For(
                target=ast.Name(block) | ast.Tuple([ast.Name(), ast.Name(block)]),
                body=[ast.Assign([ast.Name(result)], ast.Call(ast.Name(called), [ast.Name(given), *_]) as call)],
            ) if called == block and given == result and mentions(call, result) == 1:
                # No other code may run between two blocks.
                runs_more = sum(isinstance(node, ast.Call) for node in ast.walk(call)) > 1
                if _iterates(loop.iter, name) and not runs_more:
                    return range(call.lineno, (call.end_lineno or call.lineno) + 1)
    return None


def _iterates(expression: ast.expr, name: str) -> bool:
    match expression:
        case ast.Call(ast.Name("enumerate"), [inner], []) | ast.Subscript(inner, ast.Slice(step=None)):
            return _iterates(inner, name)
    return isinstance(expression, ast.Attribute) and expression.attr == name


class Boundary:
    """A block's start and end. `name` is that of its first norm."""

    def __init__(self, block: nn.Module, name: str, norms: Mapping[nn.Module, Norm], stack: Stack | None) -> None:
        self._block, self._name, self._stack = block, name, stack
        self._norm = norms[getattr(block, name)]
        blocks = [] if stack is None else [*stack.blocks]
        following = blocks[blocks.index(block) + 1 :] if blocks else []
        self._next = following[0] if following and type(following[0]) is type(block) else None
        self._next_norm = norms.get(getattr(self._next, name, None))  # type: ignore[arg-type]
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
        following: Any = self._next
        if self._next_norm is None or not unobserved(self._block, following) or not self._is_called_by_the_loop():
            return first + second
        # Compiling, checkpointing and CUDA graphs all put their call there.
        wrapped = "_compiled_call_impl" in following.__dict__
        module = following._modules.get(self._name)
        if wrapped or (results := self._next_norm.fused_sum(module, first, second)) is None:
            return first + second
        normed, total = results
        total.__dict__[_NORMED] = module, normed
        return total

    def _is_called_by_the_loop(self) -> bool:
        """For `enter` and `leave`. Callers needn't be walked again if they are as many, and end at the same place."""
        if (stack := self._stack) is None:
            return False
        try:
            frame: Any = sys._getframe(self._depth)
        except ValueError:
            frame = sys._getframe()
        if frame.f_code is stack.loop and frame.f_lasti == self._instruction:
            return True
        frame, depth = sys._getframe(3), 3
        while frame is not None and frame.f_code is not stack.loop:
            if not frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
                return False
            frame, depth = frame.f_back, depth + 1
        if frame is None or frame.f_lineno not in stack.lines:
            return False
        self._depth, self._instruction = depth, frame.f_lasti
        return True
