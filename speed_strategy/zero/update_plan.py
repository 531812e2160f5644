"""The fused kernels' tables of pointers, made once and kept while the steps are alike."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.native.interface import Variant
from speed_strategy.ops.table import TensorTable
from speed_strategy.ops.update import Launch, tables
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.fused_updates import Task, by_launch, entry_of
from speed_strategy.zero.gradients import Gradient
from speed_strategy.zero.known_optimizers import rule_of
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.updates import Owned

# The buckets that are updated together, before their weights are sent.
Round = Sequence[Bucket]
MakeTasks = Callable[[Mapping[Tensor, Owned]], Sequence[Task]]


@dataclass
class _Table:
    """It holds no gradient, and no weight that user code can rebind: each step fills those in."""

    round: int
    group: int
    variant: Variant
    table: TensorTable
    # Where its rows are among a step's gradients.
    positions: list[int]
    # Whose weights to fill in, unless all of them keep their place.
    weights: list[tuple[Bucket, Slot]]


class UpdatePlan:
    """The owners of the tensors in the tables call `forget` when they replace any, so that none is kept alive."""

    def __init__(self, optimizer: Optimizer, bucket_of: Mapping[Slot, Bucket]) -> None:
        self._optimizer, self._bucket_of = optimizer, bucket_of
        self._tables: list[_Table] = []
        self._made_for: object = None

    def forget(self) -> None:
        self._tables, self._made_for = [], None

    def launches(
        self, rounds: Sequence[Round], items: Sequence[Gradient], grads: Sequence[Tensor], make_tasks: MakeTasks
    ) -> list[list[Launch]]:
        """For each round. `grads` has this rank's elements of each of `items`."""
        groups = self._optimizer.param_groups
        rules = [rule_of(self._optimizer, group) for group in groups]
        # All that decides which row is in which table, and what its columns are.
        form = (
            rounds,
            items,
            [grad.dtype for grad in grads],
            _numbered([item.edit for item in items]),
            [list(map(id, group["params"])) for group in groups],
            _numbered(rules),
            [(rule.op, rule.moments(torch.float32)) for rule in rules],
        )
        if form != self._made_for or any(each.table.has_moved() for each in self._tables):
            self.forget()
            self._tables, self._made_for = self._make(rounds, items, grads, make_tasks), form
        launches: list[list[Launch]] = [[] for _ in rounds]
        for each in self._tables:
            columns: dict[str, list] = {"grad": [grads[position] for position in each.positions]}
            if each.weights:
                columns["weight"] = [bucket.weights.owned(slot)[0] for bucket, slot in each.weights]
            table, edit = each.table.filled(columns), items[each.positions[0]].edit
            launches[each.round].append(Launch(rules[each.group], each.variant, table, edit.scale, edit.limit))
        return launches

    def _make(
        self, rounds: Sequence[Round], items: Sequence[Gradient], grads: Sequence[Tensor], make_tasks: MakeTasks
    ) -> list[_Table]:
        owned: dict[Tensor, Owned] = {
            item.slot.param: Owned(item.slot, *self._bucket_of[item.slot].weights.owned(item.slot), grad, item.edit)
            for item, grad in zip(items, grads, strict=True)
        }
        tasks = {task.part.slot: task for task in make_tasks(owned)}
        position_of = {item.slot: position for position, item in enumerate(items)}
        groups = enumerate(self._optimizer.param_groups)
        group_of = {id(param): index for index, group in groups for param in group["params"]}
        made = []
        for number, buckets in enumerate(rounds):
            some = [tasks[slot] for bucket in buckets for slot in bucket.slots if slot in tasks]
            for (_, rule), alike in by_launch(some).items():
                entries = [entry_of(task) for task in alike]
                for variant, table, rows in tables(rule, entries, entries[0].weight.device):
                    slots = [alike[row].part.slot for row in rows]
                    weights = [(self._bucket_of[slot], slot) for slot in slots]
                    table.vacate("grad")
                    if all(bucket.weights.keeps_place for bucket, _ in weights):
                        weights = []
                    else:
                        table.vacate("weight")
                    positions = [position_of[slot] for slot in slots]
                    made.append(_Table(number, group_of[id(slots[0].param)], variant, table, positions, weights))
        return made


def _numbered(values: Sequence[Hashable]) -> list[int]:
    """Tells which of the values are equal, and nothing else of them."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return [numbers[value] for value in values]
