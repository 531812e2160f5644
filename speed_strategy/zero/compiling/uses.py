"""Finds how a graph uses each guarded weight, and gives each use that can take it in 16 bits an input of its own."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from speed_strategy.zero.compiling.nodes import (
    EXAMPLE,
    example,
    like,
    name_of,
    storages_of,
    was_written,
    written_by,
)

_16_BITS = (torch.bfloat16, torch.float16)
# With a result in 16 bits, these have cast all their operands to that dtype before anything else.
_PRODUCTS = {
    "linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
}  # fmt: skip
# Casting their result gives what casting their input does, and so it is for the gradient.
_REARRANGING = {
    "t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze",
    "contiguous",
}  # fmt: skip
_QUESTIONS = {"size", "stride", "dim", "numel", "element_size", "is_contiguous", "is_floating_point", "get_device"}
_CASTS = {"to", "type_as", "bfloat16", "half"}
# The names of calls that address a tensor's storage, or share it with another tensor as assigning `.data` does.
_ON_STORAGE = ("as_strided", "set_", "shallow_copy_data_")


@dataclass(frozen=True)
class Use:
    """An input of the graph that has a weight's values."""

    # The graph's original input.
    weight: Node
    dtype: torch.dtype
    # Whether it has to be the weight's own memory.
    in_place: bool = False


def separate_uses(module: GraphModule, weight: Node, embeds_in: torch.dtype | None) -> dict[Node, Use]:
    """Change the weight's graph, and return the inputs that now stand for it. `module` has the subgraphs.

    Two uses don't share a 16-bit input, since autocast's casts would have their gradients summed in fp32.
    """
    own = example(weight)
    for user in set(weight.users).difference(_real_users(weight)):
        weight.graph.erase_node(user)
    if _needs_own_memory(weight):
        return {weight: Use(weight, own.dtype, in_place=True)}
    uses = {weight: Use(weight, own.dtype)}
    for user in list(weight.users) if own.dtype == torch.float32 else ():
        if embeds_in is not None and _embeds(user, weight, embeds_in):
            dtype, between = embeds_in, [_widen_after(user)]
        elif (found := _cast_by(module, user, weight)) is not None:
            dtype, between = found
        else:
            continue
        with weight.graph.inserting_after(weight):
            narrow = weight.graph.placeholder(f"{weight.name}_{len(uses)}")
        narrow.meta[EXAMPLE] = own
        user.replace_input_with(weight, narrow)
        for node in (narrow, *between):
            node.meta[EXAMPLE] = like(example(node), own.fake_mode, dtype)
        uses[narrow] = Use(weight, dtype)
    return uses


def _real_users(value: Node) -> list[Node]:
    """Dynamo leaves nodes for some of the questions that it has answered itself, such as `is_meta`."""
    return [user for user in value.users if user.users or not (user.target is getattr or name_of(user) in _QUESTIONS)]


def _needs_own_memory(weight: Node) -> bool:
    """Whether the graph may write to the weight, uses its storage, or returns a view of it."""
    storages, aliases, pending = storages_of(weight), {weight}, [weight]
    while pending:
        alias = pending.pop()
        if was_written(alias):
            return True
        for user in alias.users:
            if user.op == "output" or alias in written_by(user) or name_of(user).startswith(_ON_STORAGE):
                return True
            if user not in aliases and storages & storages_of(user):
                aliases.add(user)
                pending.append(user)
    return False


def _cast_by(module: GraphModule, user: Node, value: Node) -> tuple[torch.dtype, list[Node]] | None:
    """The 16-bit dtype that `user` takes `value` in, and the nodes on the way, whose results then have it too."""
    name, result = name_of(user), example(user)
    if [*user.args, *user.kwargs.values()].count(value) != 1:
        return None
    if name == "tag_activation_checkpoint":
        body = module.get_submodule(user.args[0].target)  # type: ignore[union-attr, arg-type]
        assert isinstance(body, GraphModule)
        return _cast_after(body, body.graph.find_nodes(op="placeholder")[user.args.index(value) - 1])
    if user.target is torch.ops.speed_strategy.linear_cross_entropy.default:
        dtype = next(argument for argument in user.args if isinstance(argument, torch.dtype))
        return (dtype, []) if dtype in _16_BITS else None
    if not isinstance(result, torch.Tensor) or not _is_torchs(user):
        return None
    if name in _PRODUCTS and "out" not in user.kwargs:
        return (result.dtype, []) if result.dtype in _16_BITS else None
    if user.args[:1] != (value,) or result.device != example(value).device:
        return None
    if name in _CASTS and result.dtype in _16_BITS:
        # The cast will do nothing, so its result has to be safe from writes too.
        return None if _needs_own_memory(user) else (result.dtype, [])
    return _cast_after(module, user) if name in _REARRANGING and result.dtype == torch.float32 else None


def _cast_after(module: GraphModule, value: Node) -> tuple[torch.dtype, list[Node]] | None:
    users = _real_users(value)
    found = _cast_by(module, users[0], value) if len(users) == 1 else None
    return None if found is None else (found[0], [value, *found[1]])


def _is_torchs(node: Node) -> bool:
    """A function that the user has allowed into the graph may have any name."""
    owner = getattr(node.target, "__module__", None) or "torch"
    return node.op == "call_method" or owner.partition(".")[0] in ("torch", "_operator", "builtins")


def _embeds(user: Node, weight: Node, dtype: torch.dtype) -> bool:
    device = example(weight).device.type
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype
    return casts and user.target is F.embedding and user.args[1:2] == (weight,)


def _widen_after(node: Node) -> Node:
    """Keep the rest of the graph as it was traced, when this node's result has 16 bits."""
    with node.graph.inserting_after(node):
        wide = node.graph.call_method("float", (node,))
    wide.meta = node.meta.copy()
    node.replace_all_uses_with(wide, lambda user: user is not wide)
    return node
