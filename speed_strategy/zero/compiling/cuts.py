"""Chooses where to cut a graph, so that each piece uses the weights of one section."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import torch
from torch.fx import Node

from speed_strategy._compat import FakeTensor, enter_autocast, exit_autocast, set_grad_enabled
from speed_strategy.zero.compiling.nodes import (
    example,
    has_graph,
    name_of,
    storages_of,
    tensors_of,
    was_written,
    written_by,
)

# Called once to choose attention's kernels, and again to put the choice back. Many models do that in each block.
_CHOOSING_ATTENTION = "_sdpa_kernel"
_HARMLESS = ("_assert", "_check", "sym_constrain_range", "_log_api_usage_once", "lazy_load_decompositions")


def choose_cuts(steps: Sequence[Node], sections: Mapping[Node, int]) -> tuple[list[int], bool]:
    """The indices of the steps that begin a new piece, and whether every change of section has got one.

    `steps` are the graph's calls and its output. Of the places between two sections, the one with the fewest bytes in
    use is taken. That is usually the end of a block, where the compiler has little to fuse.
    """
    used = [
        (index, {sections[node] for node in step.all_input_nodes if node in sections})
        for index, step in enumerate(steps)
    ]
    gaps = [
        range(last + 1, first + 1)
        for (last, before), (first, after) in pairwise(use for use in used if use[1])
        if not after <= before
    ]
    costs = list(_costs(steps)) if gaps else []
    best = [min(((cost, at) for at in gap if (cost := costs[at]) is not None), default=None) for gap in gaps]
    return [found[1] for found in best if found is not None], None not in best


def _costs(steps: Sequence[Node]) -> Iterator[int | None]:
    """For each step, the bytes that would cross a cut before it, or None if there can't be one."""
    last_use = {node: index for index, step in enumerate(steps) for node in step.all_input_nodes}
    last_write = {storage: index for index, step in enumerate(steps) for storage in _may_write(step)}
    # It differentiates what the graph has computed so far.
    last_grad = max((index for index, step in enumerate(steps) if step.target is torch.autograd.grad), default=-1)
    # A piece is traced without the settings of earlier ones.
    settings = [index for index, step in enumerate(steps) if _may_change_a_setting(step)]
    with_settings = range(settings[0] + 1, settings[-1] + 1) if settings else ()
    attention_is_chosen = False
    # What is in use, with its size and the last step that may write to it.
    live: dict[Node, tuple[int | None, int]] = {}
    for index, step in enumerate(steps):
        # A piece is compiled for inputs that share no memory, and are as Dynamo's examples were at the graph's end.
        crosses = all(size is not None and written < index for size, written in live.values())
        allowed = crosses and index > last_grad and index not in with_settings and not attention_is_chosen
        yield sum(size or 0 for size, _ in live.values()) if allowed else None
        attention_is_chosen ^= name_of(step) == _CHOOSING_ATTENTION
        for node in step.all_input_nodes:
            if last_use[node] == index:
                live.pop(node, None)
            elif node.op == "placeholder" and was_written(node) and has_graph(node):
                live[node] = None, index  # It may have come without a graph, which the next piece wouldn't expect.
        if step.users and step.target is not enter_autocast:
            live[step] = _size(step), max((last_write.get(storage, -1) for storage in storages_of(step)), default=-1)


def _may_change_a_setting(step: Node) -> bool:
    """Whether the call is made for an effect that isn't on a tensor, and that a piece doesn't know to repeat."""
    if step.op != "call_function" or step.users or step.target in (set_grad_enabled, exit_autocast):
        return False
    computes = example(step) is not None or any(map(tensors_of, step.all_input_nodes))
    return not computes and not name_of(step).startswith((*_HARMLESS, _CHOOSING_ATTENTION))


def _size(node: Node) -> int | None:
    """None for what can't be a piece's input: tuples, subclasses, floats, and sizes that depend on data."""
    value = example(node)
    if isinstance(value, torch.SymInt):
        return None if value.node.hint is None else 0
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return None
    size = value.numel() * value.element_size()
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _may_write(step: Node) -> set[int]:
    """The storages. A call that writes without saying so returns what it has written to, or nothing."""
    suspects = {storage for node in step.all_input_nodes if was_written(node) for storage in storages_of(node)}
    if step.op == "output" or example(step) is not None:
        suspects &= storages_of(step)
    return suspects.union(*map(storages_of, written_by(step)))
