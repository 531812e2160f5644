"""Keeps an optimizer's state in shards, while `optimizer.state` shows user code the full state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy._logging import notice
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer, reconnected
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.host_memory import HostMemory
from speed_strategy.zero.offload.placement import HOST, Placement, put, store
from speed_strategy.zero.optim.registry import has_rule, is_known, is_ours, rule_of, state_names
from speed_strategy.zero.optim.state_layout import State, StateLayout, full_states, is_segment, moved
from speed_strategy.zero.optim.state_view import LazyEntry, StateView, hand_out
from speed_strategy.zero.state_dict.lazy_tensor import copy_of

_REPLACED = "This part of optimizer.state was replaced, and its values are gone. Keep a deepcopy of it."


class ShardedState:
    """This rank's part of each parameter's state, as a `StateLayout` shards it.

    State that user code has fetched is unsharded, and lives in the view. If user code still holds it at a step, it
    stays up to date as under DDP: its tensors become stand-ins or, if other tensors view their memory, are given the
    new values after each step.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        buckets: Sequence[Sequence[ParamInfo]],
        ranks: ProcessGroups,
        shard_server: ShardServer,
        placement: Placement,
        tensorwise: bool,
    ) -> None:
        self.shards: dict[ParamInfo, State] = {}
        # Called when `shards` gets other tensors, unless by a step.
        self.on_move: Callable[[], None] = lambda: None
        self.infos = infos = [*chain(*buckets)]
        self.ranks, self._buckets = ranks, buckets
        self.layout = StateLayout(infos, ranks.rank, ranks.size, tensorwise)
        self._optimizer, self._device, self._placement = optimizer, ranks.device, placement
        self._infos = {info.param: info for info in infos}
        self._shard_server: ShardServer | None = None
        self._connect(shard_server)
        self.lock = shard_server.lock
        # None if any name may be the optimizer's.
        self._names = state_names(optimizer) if is_known(optimizer) else None
        # What user code has added to the state of parameters whose state is sharded. Each rank keeps its own, as it is.
        self._added: dict[ParamInfo, State] = {}
        # The parameters whose state is unsharded, each with the number of steps for which it has been held.
        self._unsharded: dict[ParamInfo, int] = {}
        self._lazy: dict[ParamInfo, LazyEntry] = {}
        self._view = StateView(self, defaultdict(dict))
        if not isinstance(optimizer.state, dict):
            self._take_one_by_one(optimizer.state)
        self.settle()

    @staticmethod
    def left_sharded_in(optimizer: Optimizer) -> "ShardedState | None":
        state: Any = optimizer.state
        owner = state.owner if isinstance(state, StateView) else None
        return owner if isinstance(owner, ShardedState) and owner._shard_server is None else None

    def leave_sharded(self) -> None:
        """Stay sharded, off the device, after the fit."""
        self.settle()
        self.on_move()
        for state in self.shards.values():
            state.update(moved(state, HOST))
        self._shard_server, self._device, self.on_move = None, HOST, lambda: None

    def left_sharded_state_dict(self) -> dict[str, Any]:
        """The state dict on the first rank, and nothing on the others. All ranks call this together."""
        with reconnected(self.ranks) as (ranks, shard_server):
            self._connect(shard_server)
            try:
                shard_server.publish()
                return self.state_dict() if ranks.is_first else {}
            finally:
                self._shard_server = None

    def settle(self) -> None:
        """Reshard the state that user code has fetched, replaced or loaded."""
        self.follow()
        if self._unsharded:
            self.on_move()
        for info in list(self._unsharded):
            self._take_back(info)

    def refresh(self) -> None:
        """Give the state that user code still holds its new values. Call this after the step has been published."""
        for info, group in self._in_order() if self._unsharded else ():
            if info in self._unsharded:
                self._unsharded[info] += 1
                self._hand_out(info, group, self._device)
        if kept := [
            info.name for info, steps in self._unsharded.items() if steps > 2 and self._view.entries.get(info.param)
        ]:
            notice(
                f"Your code keeps a view of the optimizer's state for {kept[0]}, so that state is fetched after every "
                "step. The results are the same; keep a clone to save the time and memory.",
                once="held state",
            )

    def fetch(self, view: StateView, keys: Iterable[Any] | None, device: torch.device | None = None) -> None:
        """Unshard these entries of the view, or all of them if `keys` is None."""
        if view is not self._view:
            raise RuntimeError(_REPLACED)
        wanted = {*self._infos.values()} if keys is None else {self._infos[key] for key in keys if key in self._infos}
        if not (missing := wanted - self._unsharded.keys()):
            return
        for info, group in self._in_order():
            if info in missing:
                self._hand_out(info, group, device or self._device)
            if keys is None and info.param in view.entries:  # In the optimizer's order.
                view.entries[info.param] = view.entries.pop(info.param)

    def state_dict(self) -> dict[str, Any]:
        """What the optimizer would have written without sharding. Other ranks' segments are joined on the host."""
        with self.lock:
            self.follow()
            sharded = ((info, group) for info, group in self._in_order() if info not in self._unsharded)
            return self.state_dict_with({info.param: self._join(info, group, HOST) for info, group in sharded})

    def live_state_dict(self, on_host: bool) -> dict[str, Any]:
        """As the optimizer's own: its tensors are the state, and follow later steps."""
        with self.lock:
            self.follow()
            self.fetch(self._view, None, HOST if on_host else None)
            return self._optimizer.state_dict()

    def state_dict_with(self, joined: Mapping[Any, State]) -> dict[str, Any]:
        """The optimizer's own state dict, with `joined` as the state of the parameters that are sharded here."""
        with self.lock:
            self.follow()
            states = self.other_entries()
            for info, _ in self._in_order():
                state = self._view.entries.get(info.param) if info in self._unsharded else joined.get(info.param)
                if state or info in self._added:
                    states[info.param] = (state or {}) | self._added.get(info, {})
            self._optimizer.state = defaultdict(dict, states)
            try:
                return self._optimizer.state_dict()
            finally:
                self._optimizer.state = self._view  # type: ignore[assignment]

    def current_shards(self) -> dict[ParamInfo, State]:
        """This rank's shards, including what user code has changed since the last step."""
        with self.lock:
            self.follow()
            entries = self._view.entries
            changed = {
                info: self._shard(info, self._separate(entries.get(info.param, {}))[0]) for info in self._unsharded
            }
            return {info: state for info, state in (self.shards | changed).items() if state}

    def read_full(self, info: ParamInfo, name: str) -> Tensor:
        """One element-wise value. No collective is involved."""
        if info in self._unsharded:
            return self._view.entries[info.param][name]
        return self.layout.join(info, name, [self._read(info, rank)[name] for rank in self.layout.holders(info)], HOST)

    def other_entries(self) -> dict[Any, State]:
        """The entries that belong to no sharded parameter."""
        return {key: state for key, state in self._view.entries.items() if key not in self._infos}

    def give_up(self, info: ParamInfo, joined: State) -> State:
        """Hand a parameter's entry over for good. `joined` is the full state that the ranks' shards make up."""
        entry, added = self._view.entries.pop(info.param, None), self._added.pop(info, {})
        if (lazy := self._lazy.pop(info, None)) is not None:
            lazy.fill(joined)
        if entry is not None:
            return entry
        return {} if info in self._unsharded else joined | added

    def keep(self, info: ParamInfo, full: State) -> None:
        """Store a parameter's state after a tensorwise step, which has used the full state."""
        before, state = self.shards.get(info, {}), self.layout.shard(info, full, copy=False)
        for name, value in state.items():
            if self._placement.offloads_state and is_segment(value):
                reusable = is_segment(before.get(name)) and before[name].dtype == value.dtype
                state[name] = before[name] if reusable else self._placement.state.zeros(value.numel(), value.dtype)
                store(state[name], value)
        self.shards[info] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a full state dict, reading only this rank's segments. What is kept is a copy."""
        self.prepare_to_load(state_dict)()

    def prepare_to_load(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        """Do the reading, which may fail on one rank alone. Nothing changes until the result is called."""
        saved, own = (
            [group["params"] for group in groups]
            for groups in (state_dict["param_groups"], self._optimizer.param_groups)
        )
        param_of = dict(zip(chain(*saved), chain(*own), strict=False))
        # Any loader explains a difference in the groups.
        if [*map(len, saved)] != [*map(len, own)] or not self._loads_segments():
            return partial(self._load_full, tree_map_only(Tensor, copy_of, state_dict))
        group_of = {key: group for group in state_dict["param_groups"] for key in group["params"]}
        local = {
            key: self._copy_part(param_of.get(key), self._applicable(param_of.get(key), group_of.get(key), state))
            for key, state in state_dict["state"].items()
        }
        return partial(self._load_segments, state_dict, local, param_of)

    def _load_full(self, state_dict: dict[str, Any]) -> None:
        with self.lock:
            self._optimizer.load_state_dict(state_dict)
            self._lose_lazy()
            self.settle()
            self._publish()

    def _publish(self) -> None:
        assert self._shard_server is not None
        self._shard_server.publish()

    def _loads_segments(self) -> bool:
        """Whether the optimizer can load segments. A `load_state_dict` of its own may need full tensors."""
        return is_ours(self._optimizer) or type(self._optimizer).load_state_dict is Optimizer.load_state_dict

    def _applicable(self, param: Any, group: Any, state: State) -> State:
        """What our optimizers' loader would make of a saved state. torch's Adam gets 8-bit moments in fp32 too."""
        optimizer = self._optimizer
        if not has_rule(optimizer) or param not in self._infos:
            return state
        rule = rule_of(optimizer, optimizer.defaults | group)
        converted = dict(rule.converted(state, self._infos[param].on_meta()))
        return rule.applicable(converted, param.dtype, masters=True) if is_ours(optimizer) else converted

    def _load_segments(self, state_dict: dict[str, Any], local: dict[Any, State], param_of: dict[Any, Tensor]) -> None:
        optimizer, ours = self._optimizer, is_ours(self._optimizer)
        # Our loader takes only full tensors, and torch's would move offloaded segments to the device.
        withheld = {
            param_of[key]: {
                name: state.pop(name) for name in self._separate(state)[0] if ours or is_segment(state[name])
            }
            for key, state in local.items()
            if (ours or self._placement.offloads_state) and state and param_of.get(key) in self._infos
        }
        with self.lock:
            optimizer.load_state_dict(state_dict | {"state": {key: state for key, state in local.items() if state}})
            for param, segments in withheld.items():
                optimizer.state[param].update(segments)
            self._lose_lazy()
            self.follow()
            self.on_move()
            self._unsharded.clear()
            for info in self.infos:
                self.shards[info], added = self._separate(self._view.entries.pop(info.param, {}))
                self._added |= {info: added} if added else {}
            self.shards = {info: state for info, state in self.shards.items() if state}
            self._publish()

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        self.follow()
        states: dict[ParamInfo, State] = {}
        if memory is not None:
            for infos in self._buckets:
                states |= full_states(infos, self.shards, self.layout, memory)
        else:
            states = {
                info: self._join(info, group, device) for info, group in self._in_order() if info not in self._unsharded
            }
        for info, _ in self._in_order():
            present = info.param in self._view.entries
            if (entry := self.give_up(info, states.get(info, {}))) or present:
                self._view.entries[info.param] = entry
        view, self._view = self._view, StateView(self, {})
        view.owner, self._optimizer.state = None, view.entries  # type: ignore[assignment]
        # Lightning and Fabric move all state but `step`, which these optimizers need on the device.
        for info, group in self._in_order():
            state = self._optimizer.state.get(info.param, {})
            if (group.get("fused") or group.get("capturable")) and isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(self._device)

    def free_shard(self) -> None:
        self.shards = {}
        self.on_move()

    def follow(self) -> None:
        """Catch up with user code that has assigned to an entry or replaced `optimizer.state`, as loading does."""
        replaced = self._optimizer.state is not self._view  # type: ignore[comparison-overlap]
        for info, lazy in list(self._lazy.items()):
            if replaced or not lazy.is_unchanged(self._view.entries.get(info.param)):
                self._wake(info)
        if replaced:
            state: Any = self._optimizer.state
            self._view = StateView(self, state if isinstance(state, dict) else defaultdict(dict, state))
            self._unsharded, self._added = dict.fromkeys(self.infos, 0), {}
            self._optimizer.state = self._view  # type: ignore[assignment]

    def _wake(self, info: ParamInfo) -> None:
        with self.lock:
            if (lazy := self._lazy.get(info)) is not None:
                groups = (each for each in self._optimizer.param_groups if id(info.param) in map(id, each["params"]))
                self._hand_out(info, next(groups, {}), lazy.device)

    def _lose_lazy(self) -> None:
        """When all ranks load, the others may already have replaced the shards that these stand for."""
        while self._lazy:
            self._lazy.popitem()[1].lose(_REPLACED)

    def _take_one_by_one(self, states: Mapping[Any, State]) -> None:
        """Shard the state from a mapping that gathers each entry only when it is asked for it."""
        self._optimizer.state = self._view  # type: ignore[assignment]
        for key in states:
            self._view.entries[key] = states[key]
            if key in self._infos:
                self._unsharded[self._infos[key]] = 0
                self._take_back(self._infos[key])

    def _take_back(self, info: ParamInfo) -> None:
        if self.ranks.size == 1:  # They may be views of the entry's tensors.
            self.shards.pop(info, None)
        names = [*self._separate(self._view.entries.get(info.param, {}))[0]]
        held = self._view.is_held(info.param, names)
        own, added = self._separate(self._view.entries.get(info.param, {}))
        if local := self._shard(info, own, copy=held):
            self.shards[info] = local
        else:
            self.shards.pop(info, None)
        if not held:
            self._view.entries.pop(info.param, None)
        elif lazy := LazyEntry.of(self._view.entries.get(info.param, {}), names, partial(self._wake, info)):
            self._lazy[info] = lazy
        else:
            return
        del self._unsharded[info]
        self._added |= {info: added} if added else {}

    def _hand_out(self, info: ParamInfo, group: Mapping[str, Any], device: torch.device) -> None:
        with torch.inference_mode(False), torch.no_grad():
            fresh, added = self._join(info, group, device, copy=True), self._added.pop(info, {})
            if (lazy := self._lazy.pop(info, None)) is not None:
                lazy.fill(fresh)
            elif fresh or added:
                hand_out(entry := self._view.entries.setdefault(info.param, {}), fresh)
                entry.update(added)
        self._unsharded.setdefault(info, 0)

    def _separate(self, state: State) -> tuple[State, State]:
        """The optimizer's own values, and those that user code has added."""
        own = {name: value for name, value in state.items() if self._names is None or name in self._names}
        return own, {name: value for name, value in state.items() if name not in own}

    def _connect(self, shard_server: ShardServer) -> None:
        self._shard_server = shard_server
        self._keys = {info: shard_server.offer(partial(self._offer, info)) for info in self._infos.values()}

    def _offer(self, info: ParamInfo) -> State:
        """The shard server copies a tensor to the host, but not one inside a list or a dict, so this does."""
        state = self.shards.get(info, {})
        return {name: value if isinstance(value, Tensor) else moved(value, HOST) for name, value in state.items()}

    def _read(self, info: ParamInfo, rank: int) -> State:
        if rank == self.ranks.rank:
            return self._offer(info)
        if self._shard_server is None:
            raise RuntimeError(
                "The optimizer's state has stayed sharded, as it does after a failed run, and for a large model at "
                "stage 3 or with NVMe offload. Use it in a hook such as on_train_end, or call "
                "trainer.save_checkpoint on all ranks."
            )
        return self._shard_server.read(self._keys[info], rank)

    def _copy_part(self, key: Any, saved: State) -> State:
        if (info := self._infos.get(key)) is None:
            return tree_map_only(Tensor, copy_of, saved)
        own, added = self._separate(saved)
        return self._shard(info, own, copy=True) | tree_map_only(Tensor, copy_of, added)

    def _shard(self, info: ParamInfo, state: State, copy: bool = False) -> State:
        local = self.layout.shard(info, state, copy)
        for name in (name for name in local if is_segment(local[name])):
            if not self._placement.offloads_state:
                local[name] = local[name].to(self._device)
            else:
                local[name] = put(
                    self._placement.state, local[name] if is_ours(self._optimizer) else local[name].to(info.dtype)
                )
        return local

    def _join(self, info: ParamInfo, group: Mapping[str, Any], device: torch.device, copy: bool = False) -> State:
        """Without `copy`, the result may share memory with shards that other ranks read."""
        step_device = device if group.get("fused") or group.get("capturable") else HOST
        with torch.inference_mode(False):
            holders = self.layout.holders(info)
            full = self.layout.full(info, [self._read(info, rank) for rank in holders], device)
            for name, value in full.items():
                if isinstance(value, Tensor):
                    shared = copy and self.ranks.size > 1 and (len(holders) == 1 or not value.ndim)
                    # `.data` is no view, whose base would count as a holder.
                    full[name] = value.to(step_device if name in ("step", "mu_product") else device, copy=shared).data
        if self._names is not None:
            self._names.update(full)
        return full

    def _in_order(self) -> list[tuple[ParamInfo, dict[str, Any]]]:
        """Each with its group, in the optimizer's order. A parameter that has left its group keeps its state."""
        groups = {param: group for group in self._optimizer.param_groups for param in group["params"]}
        return [(self._infos[param], groups.get(param, {})) for param in groups | self._infos if param in self._infos]
