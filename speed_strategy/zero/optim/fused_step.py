"""Steps this rank's shards with the fused kernels: on its device, or on the CPU if the state is offloaded."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.core.plans import guard_for
from speed_strategy.ops.core.table import TensorTable
from speed_strategy.ops.native.interface import Variant
from speed_strategy.ops.optim.lamb import LambOptions, lamb_squares, trust_ratios
from speed_strategy.ops.optim.rule import REMAINDER_KEYS, Moment, Rule
from speed_strategy.ops.optim.update import Entry, Launch, tables, update
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.grads.lazy_grad import Gradient, PendingScale
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.pipeline import Chunk, spans, stream
from speed_strategy.zero.offload.placement import HOST, Held, Place, load, put
from speed_strategy.zero.optim.native_step import Owned, on_host
from speed_strategy.zero.optim.registry import is_ours, rule_of
from speed_strategy.zero.optim.state_layout import State

# The buckets that are updated together, before their weights are sent.
_Round = Sequence[Bucket]
_MakeTasks = Callable[[Mapping[Tensor, Owned]], Sequence["Task"]]


@dataclass
class Task:
    """What a kernel needs to update this rank's elements of one parameter."""

    part: Owned
    rule: Rule
    arrays: Sequence[Moment]
    state: State
    # LAMB's ratio for the full parameter.
    trust: Tensor | None = None

    @property
    def remainder(self) -> Held | None:
        """The master remainder. The engine holds a split weight's, and our optimizers' state a 16-bit parameter's."""
        key = REMAINDER_KEYS.get(self.part.info.dtype)
        return self.state[key] if self.arrays and self.arrays[-1].name == key else self.part.remainder


def tasks_of(
    optimizer: Optimizer, owned: Mapping[Tensor, Owned], shards: dict[ParamInfo, State], place: Place
) -> list[Task]:
    """State that is missing from `shards` is made in `place`."""
    tasks, masters = [], is_ours(optimizer)
    for group in optimizer.param_groups:
        rule = rule_of(optimizer, group)
        for part in (owned[param] for param in group["params"] if param in owned):
            arrays, state = rule.arrays(part.info.dtype, masters), shards.get(part.info, {})
            if any(getattr(state.get(array.name), "dtype", None) != array.dtype for array in arrays):
                kept = rule.applicable(state, part.info.dtype, masters)
                state = shards[part.info] = {"step": kept.get("step", 0.0)} if "step" in rule.scalars else {}
                state |= {array.name: _array(array, kept.get(array.name), part, place) for array in arrays}
            tasks.append(Task(part, rule, arrays, state))
    return tasks


def _array(array: Moment, kept: Held | None, part: Owned, place: Place) -> Held:
    if kept is not None:
        return kept if kept.dtype == array.dtype else put(place, load(kept, HOST).to(array.dtype))
    numel = array.numel(part.weight.numel())
    if array.initial:
        return put(place, torch.full((numel,), array.initial, dtype=array.dtype, device=HOST))
    return place.zeros(numel, array.dtype)


def measure_trust(tasks: Sequence[Task], infos: Sequence[ParamInfo], ranks: ProcessGroups, offloaded: bool) -> None:
    """Set LAMB's trust ratios, whose norms are sums over each parameter's owners. All ranks call this together."""
    adapted = [task for task in tasks if isinstance(task.rule, LambOptions)]
    device = HOST if offloaded else ranks.device
    squares = _offloaded_squares(adapted, ranks.device) if offloaded else _squares(adapted)
    none = torch.zeros(2, dtype=torch.float64, device=device)
    totals = ranks.sum(torch.stack([none, *(squares.get(info, none) for info in infos)]).to(ranks.device))
    ratios = dict(zip(infos, trust_ratios(totals[1:]).to(device), strict=True))
    for task in adapted:
        task.trust = ratios[task.part.info]


def _squares(tasks: Sequence[Task]) -> dict[ParamInfo, Tensor]:
    squares: dict[ParamInfo, Tensor] = {}
    for (pending, rule), alike in _by_launch(tasks).items():
        rows = lamb_squares(rule, [_entry_of(task) for task in alike], pending.scale, pending.limit)
        squares.update(zip((task.part.info for task in alike), rows, strict=True))
    return squares


def _offloaded_squares(tasks: Sequence[Task], device: torch.device) -> dict[ParamInfo, Tensor]:
    squares = {task.part.info: torch.zeros(2, dtype=torch.float64, device=HOST) for task in tasks}
    host_scales = on_host(task.part.pending for task in tasks)

    def add(task: Task, names: list[str], *values: Tensor) -> None:
        entry, pending = (
            _piece_entry({"step": float(task.state["step"])}, names, *values),
            host_scales[task.part.pending],
        )
        squares[task.part.info] += lamb_squares(task.rule, [entry], pending.scale, pending.limit)[0]

    pieces = ((task, grad, held) for task in tasks for grad, held in _pieces(task))
    stream([Chunk([grad, *held.values()], [], partial(add, task, list(held))) for task, grad, held in pieces], device)
    return squares


def _by_launch(tasks: Sequence[Task]) -> dict[tuple[PendingScale, Rule], list[Task]]:
    alike = defaultdict(list)
    for task in tasks:
        alike[task.part.pending, task.rule].append(task)
    return alike


def _entry_of(task: Task) -> Entry:
    part, state = task.part, task.state
    # torch's optimizers count on the host. The kernel counts on the device, since only the device knows of a skip.
    if "step" in task.rule.scalars:
        step, device = state["step"], part.weight.device
        if not isinstance(step, Tensor) or step.device != device or step.dtype != torch.float32:
            state["step"] = torch.full((), float(step), dtype=torch.float32, device=device)
    state = state if task.trust is None else state | {"trust": task.trust}
    return Entry(part.weight, part.grad, state, task.remainder)  # type: ignore[arg-type]


def offloaded_fused_update(tasks: Sequence[Task], device: torch.device) -> None:
    host_scales, chunks = on_host(task.part.pending for task in tasks), []
    for task in tasks:
        state: State = task.state | {"trust": task.trust}
        scalars = {name: float(state[name]) for name in task.rule.scalars}
        for grad, held in _pieces(task):
            run = partial(_step_piece, task.rule, host_scales[task.part.pending], scalars, list(held))
            chunks.append(Chunk([grad], list(held.values()), run))
        if "step" in scalars:
            task.state["step"] = _scalar(scalars["step"] + 1)
    stream(chunks, device)


def _pieces(task: Task) -> Iterator[tuple[Held, dict[str, Held]]]:
    """For each chunk, its slice of the gradient, and its slices of the other tensors by name."""
    part, remainder = task.part, task.remainder
    moments = [array for array in task.arrays if array.name not in REMAINDER_KEYS.values()]
    for span in spans(part.weight.numel()):
        held = {"weight": part.weight[span]} | {each.name: task.state[each.name][each.span(span)] for each in moments}
        yield part.grad[span], held if remainder is None else held | {"remainder": remainder[span]}


def _piece_entry(scalars: dict[str, float], names: list[str], grad: Tensor, *values: Tensor) -> Entry:
    named = dict(zip(names, values, strict=True)) | {name: _scalar(value) for name, value in scalars.items()}
    return Entry(named["weight"], grad, named, named.get("remainder"))


def _step_piece(
    rule: Rule, pending: PendingScale, scalars: dict[str, float], names: list[str], *values: Tensor
) -> None:
    update([(rule, [_piece_entry(scalars, names, *values)])], grad_scale=pending.scale, grad_limit=pending.limit)


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=HOST)


class _MovableWeights:
    """A table's weights, where user code can rebind some. No view of those is kept, as it would keep their memory."""

    def __init__(self, rows: Sequence[tuple[Bucket, ParamInfo]], weights: Sequence[Tensor]) -> None:
        self._movable = [(row, *each) for row, each in enumerate(rows) if not each[0].weights.keeps_place]
        self._weights = list(weights)
        for row, _, info in self._movable:
            self._weights[row] = info.param
        # A parameter itself serves if it is contiguous, and this rank owns all of it.
        self._partial = [each for each in self._movable if not each[2].contiguous or len(each[2].segments) > 1]
        whole = [info for _, _, info in self._movable if info.contiguous and len(info.segments) == 1]
        self._whole = [info.param for info in whole]
        # The weights have just been checked, so a guard that is made now knows their shapes, dtypes and devices.
        self._are_as_checked = guard_for(*self._whole) if all(map(Tensor.is_contiguous, self._whole)) else None

    def get(self) -> list[Tensor]:
        usual = self._are_as_checked is not None and self._are_as_checked(*self._whole)
        weights: list[Any] = self._weights.copy()
        for row, bucket, info in self._partial if usual else self._movable:
            weights[row] = bucket.weights.owned(info)[0]
        return weights


@dataclass
class _Table:
    """A kernel's table of pointers. Each step fills in the gradients, and the weights unless all keep their place."""

    round: int
    group: int
    variant: Variant
    table: TensorTable
    # Where its rows are among a step's gradients.
    positions: list[int]
    weights: _MovableWeights | None

    def vacate(self) -> None:
        self.table.vacate("grad")
        if self.weights is not None:
            self.table.vacate("weight")


class UpdatePlan:
    """The fused kernels' tables of pointers, which are made once and kept while the steps are alike.

    Whoever replaces a tensor that is in a table calls `forget`, so that the old tensor isn't kept alive.
    """

    def __init__(self, optimizer: Optimizer, bucket_of: Mapping[ParamInfo, Bucket]) -> None:
        self._optimizer, self._bucket_of = optimizer, bucket_of
        self._tables: list[_Table] = []
        self._made_for: object = None

    def forget(self) -> None:
        self._tables, self._made_for = [], None

    def launches(
        self, rounds: Sequence[_Round], items: Sequence[Gradient], grads: Sequence[Tensor], make_tasks: _MakeTasks
    ) -> list[list[Launch]]:
        """The launches of each round. `grads` has this rank's elements of each of `items`. Then call `vacate`."""
        groups = self._optimizer.param_groups
        rules = [rule_of(self._optimizer, group) for group in groups]
        # All that decides which row is in which table, and what its columns are.
        form = (
            rounds,
            items,
            [grad.dtype for grad in grads],
            _numbered([item.pending for item in items]),
            [list(map(id, group["params"])) for group in groups],
            _numbered(rules),
            [(rule.op, rule.moments(torch.float32)) for rule in rules],
        )
        if form != self._made_for or any(each.table.has_moved() for each in self._tables):
            self.forget()
            self._tables, self._made_for = self._make(rounds, items, grads, make_tasks), form
        launches: list[list[Launch]] = [[] for _ in rounds]
        for each in self._tables:
            table, pending = each.table, items[each.positions[0]].pending
            table.fill("grad", [grads[position] for position in each.positions])
            if each.weights is not None:
                table.fill("weight", each.weights.get())
            launches[each.round].append(Launch(rules[each.group], each.variant, table, pending.scale, pending.limit))
        return launches

    def vacate(self) -> None:
        """Let go of the step's gradients, and of the weights that can be rebound."""
        for each in self._tables:
            each.vacate()

    def _make(
        self, rounds: Sequence[_Round], items: Sequence[Gradient], grads: Sequence[Tensor], make_tasks: _MakeTasks
    ) -> list[_Table]:
        owned: dict[Tensor, Owned] = {
            item.info.param: Owned(item.info, *self._bucket_of[item.info].weights.owned(item.info), grad, item.pending)
            for item, grad in zip(items, grads, strict=True)
        }
        tasks = {task.part.info: task for task in make_tasks(owned)}
        position_of = {item.info: position for position, item in enumerate(items)}
        groups = enumerate(self._optimizer.param_groups)
        group_of = {id(param): index for index, group in groups for param in group["params"]}
        made = []
        for number, buckets in enumerate(rounds):
            some = [tasks[info] for bucket in buckets for info in bucket.infos if info in tasks]
            for (_, rule), alike in _by_launch(some).items():
                entries = [_entry_of(task) for task in alike]
                for variant, table, rows in tables(rule, entries, entries[0].weight.device):
                    infos = [alike[row].part.info for row in rows]
                    placed = [(self._bucket_of[info], info) for info in infos]
                    fixed = all(bucket.weights.keeps_place for bucket, _ in placed)
                    weights = None if fixed else _MovableWeights(placed, table.columns["weight"])
                    positions = [position_of[info] for info in infos]
                    made.append(_Table(number, group_of[id(infos[0].param)], variant, table, positions, weights))
        return made


def _numbered(values: Sequence[Hashable]) -> list[int]:
    """Tells which of the values are equal, and nothing else of them."""
    if not values or values.count(values[0]) == len(values):
        return [0] * len(values)
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return [numbers[value] for value in values]
