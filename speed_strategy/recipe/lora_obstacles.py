"""Why an adapter on a layer would have no effect, or another one than it has once it is merged."""

import ast
import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from speed_strategy.recipe.errors import RecipeError

_WITHOUT_VALUES = ("dtype", "device", "shape", "size")


def obstacle(model: PreTrainedModel, name: str, config: Any, holders: Counter) -> str | None:
    """`config` is peft's, and `holders` counts the layers that have each parameter."""
    layer: Any = model.get_submodule(name)
    if not isinstance(layer, nn.Linear | Conv1D | nn.Embedding) or not acts_as_its_kind(layer):
        return "is no plain linear layer or embedding"
    if holders[layer.weight] > 1:
        return "shares its weight with another layer"
    parts = name.split(".")
    for depth in range(len(parts)):
        if ".".join(["self", *parts[depth:], "weight"]) in _reads(model.get_submodule(".".join(parts[:depth]))):
            return "has its weight read directly, so that an adapter would be passed by"
    try:
        _check_lora_target_modules_mamba(config, model, parts[-1])
    except ValueError:
        return "peft doesn't adapt in a Mamba model"
    if config.lora_bias and getattr(layer, "bias", None) is None:
        raise RecipeError(f"model.lora.lora_bias can't be merged into {name}, which has no bias. Leave out either.")
    return None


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
