"""Questions about the nodes of Dynamo's graphs, answered from the fake tensors that it leaves on them."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from speed_strategy._compat import OpOverload, has_storage, tree_leaves

EXAMPLE = "example_value"
_ASSIGNING = {
    "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift",
    "irshift",
}  # fmt: skip
_NOT_IN_PLACE = ("and_", "or_", "not_")


def example(node: Node) -> Any:
    return node.meta.get(EXAMPLE)


def name_of(node: Node) -> str:
    """The name of the function or method that the node calls, or of the attribute that it reads."""
    if node.target is getattr:
        return str(node.args[1])
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def tensors_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]


def storages_of(node: Node) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors_of(node) if has_storage(tensor)}


def has_graph(node: Node) -> bool:
    return any(tensor.grad_fn is not None for tensor in tensors_of(node))


def may_get_a_gradient(steps: Sequence[Node]) -> set[Node]:
    """All that the graph's results may be differentiated by. A call that writes or returns nothing counts as one."""
    found: set[Node] = set()
    for step in reversed(steps):
        is_result = step.op == "output" or example(step) is None or written_by(step)
        if is_result or (step in found and any(tensor.requires_grad for tensor in tensors_of(step))):
            found.update(step.all_input_nodes)
    return found


def was_written(node: Node) -> bool:
    """Whether anything in the graph writes to the node's result. Inference tensors don't tell."""
    return any(not tensor.is_inference() and tensor._version for tensor in tensors_of(node))


def written_by(node: Node) -> list[Node]:
    """The inputs that the call writes to, going by its name, its arguments or its schema."""
    name, op = name_of(node), getattr(node.target, "default", node.target)
    arguments = dict(node.kwargs)
    if isinstance(op, OpOverload):
        schema = op._schema.arguments
        arguments |= zip((each.name for each in schema), node.args, strict=False)
        written = [arguments.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    elif name.strip("_") in _ASSIGNING or (re.search("[^_]_$", name) and name not in _NOT_IN_PLACE):
        written = [*node.args[:1]]
    else:
        if inspect.isfunction(node.target):
            arguments |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
        written = [arguments.get("out"), arguments.get("input") if arguments.get("inplace") else None]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def like(tensor: Tensor, fake_mode: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A new fake tensor with the same sizes and strides, which may be symbolic."""
    with fake_mode, torch.inference_mode(False):
        new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device=tensor.device)
        return new.requires_grad_(tensor.requires_grad)
