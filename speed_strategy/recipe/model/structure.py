"""What the layers of a transformers model are, and how its code uses them. The model needs no values."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_WITHOUT_VALUES = ("dtype", "device", "shape", "size")


def is_among(name: str, targets: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def stacked_experts(model: PreTrainedModel, dims: tuple[int, ...] = (3,)) -> list[str]:
    """The linear layers of experts, where one parameter has those of all. peft needs a dimension for the experts."""
    holders = ((name, module) for name, module in model.named_modules() if "Expert" in type(module).__name__)
    named = (item for name, module in holders for item in module.named_parameters(name, recurse=False))
    return [name for name, param in named if param.ndim in dims and param.requires_grad]


def is_read_directly(model: PreTrainedModel, layer: str) -> bool:
    """Whether a module that contains this layer uses its weight without calling it."""
    parts = layer.split(".")
    return any(
        ".".join(["self", *parts[depth:], "weight"]) in _reads(model.get_submodule(".".join(parts[:depth])))
        for depth in range(len(parts))
    )


def is_reached_in_a_loop(model: PreTrainedModel, layer: str) -> bool:
    """The same for code such as RWKV's `block.attention.output.weight.div_(2)`, which starts from a variable."""
    parts = layer.split(".")
    paths = (path for depth in range(len(parts)) for path in _reads(model.get_submodule(".".join(parts[:depth]))))
    tails = (tail for root, _, tail in (path.partition(".") for path in paths) if root != "self" and tail != "weight")
    return is_among(f"{layer}.weight", tails)


def acts_as_its_kind(layer: Any) -> bool:
    """Some routers are linear layers that return their choices too, and some embeddings normalise."""
    if isinstance(layer, nn.Embedding):
        return type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    try:
        output = layer(torch.empty(2, layer.in_features, device="meta"))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return isinstance(output, Tensor) and output.shape == (2, layer.out_features)


def _reads(module: nn.Module) -> set[str]:
    """The attributes whose values its methods use. The source also has the branches that only a GPU takes."""

    def walk(node: ast.AST) -> Iterator[str]:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.FunctionDef(name=name) if "init" in name:
                return
            case ast.Attribute(attr=name) if name in _WITHOUT_VALUES:
                return
            case ast.Attribute(attr="weight"):
                yield ast.unparse(node)
            case ast.If(test=ast.BoolOp(op=ast.And(), values=tests)) if any(map(is_switched_off, tests)):
                children = node.orelse
        for child in children:
            yield from walk(child)

    def is_switched_off(test: ast.expr) -> bool:
        name = ast.unparse(test).removeprefix("self.")
        return name != "training" and vars(module).get(name) is False

    return {path for kind in type(module).__mro__ for statement in _source(kind) for path in walk(statement)}


@functools.cache
def _source(kind: type) -> list[ast.stmt]:
    if not kind.__module__.startswith("transformers.models."):
        return []
    return ast.parse(textwrap.dedent(inspect.getsource(kind))).body
