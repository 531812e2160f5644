"""An optimizer's state in shards, and `optimizer.state` showing it whole."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.deferred import copy_of
from speed_strategy.zero.host_memory import HostMemory
from speed_strategy.zero.known_optimizers import has_rule, is_ours, rule_of
from speed_strategy.zero.peers import Peers
from speed_strategy.zero.placement import HOST, Placement, put, store
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.state_layout import State, StateLayout, is_segment, moved
from speed_strategy.zero.whole_state import whole_states


class _WholeState(MutableMapping):
    """Stands in `optimizer.state`. First use fetches the whole; the next step shards it again, changes and all."""

    def __init__(self, owner: "ShardedState") -> None:
        self.owner = owner
        self.fetched: dict[Any, State] | None = None

    @property
    def _whole(self) -> dict[Any, State]:
        if self.fetched is None:
            # Pickling for a worker moves a tensor's memory, so this has none that another rank may be reading.
            self.fetched = self.owner.gather(copy=self.owner.ranks.size > 1)
        return self.fetched

    def __getitem__(self, key: Any) -> State:
        return self._whole[key]

    def __setitem__(self, key: Any, value: State) -> None:
        self._whole[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._whole[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)

    # The inherited versions of these would make the defaultdict add the key.

    def __contains__(self, key: Any) -> bool:
        return key in self._whole

    def get(self, key: Any, default: Any = None) -> Any:
        return self._whole.get(key, default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._whole.setdefault(key, default)

    def __reduce__(self) -> Any:
        return self._whole.__reduce__()


class ShardedState:
    """This rank's part of each parameter's state, as a `StateLayout` cuts it."""

    def __init__(
        self,
        optimizer: Optimizer,
        buckets: Sequence[Sequence[Slot]],
        ranks: Ranks,
        peers: Peers,
        placement: Placement,
        tensorwise: bool,
    ) -> None:
        self.shards: dict[Slot, State] = {}
        # Called when `shards` gets other tensors, unless by a step.
        self.on_move: Callable[[], None] = lambda: None
        self.slots = slots = [*chain(*buckets)]
        self.ranks, self._buckets = ranks, buckets
        self.layout = StateLayout(slots, ranks.rank, ranks.size, tensorwise)
        self._optimizer, self._device, self._placement = optimizer, ranks.device, placement
        self._slots = {slot.param: slot for slot in slots}
        self._peers: Peers | None = None
        self._connect(peers)
        # The state of frozen parameters, which no rank steps, and entries that belong to no parameter.
        self._unsharded: dict[Any, State] = {}
        self._view = _WholeState(self)
        self.settle()

    @staticmethod
    def parked_in(optimizer: Optimizer) -> "ShardedState | None":
        state: Any = optimizer.state
        return state.owner if isinstance(state, _WholeState) and state.owner._peers is None else None

    def park(self) -> None:
        """Stay sharded, off the device, after the fit."""
        self.settle()
        self.on_move()
        for state in self.shards.values():
            state.update(moved(state, HOST))
        self._peers, self._device, self.on_move = None, HOST, lambda: None

    def parked_state_dict(self) -> dict[str, Any]:
        """The state dict on the first rank, and nothing on the others. All ranks call this together."""
        ranks = Ranks(HOST, self.ranks.world, self.ranks.timeout, self.ranks.size)
        self._connect(peers := Peers(ranks))
        try:
            peers.publish()
            state_dict = self.state_dict() if ranks.is_first else {}
        finally:
            self._peers = None
        peers.wait_for_readers()
        peers.close()
        ranks.close()
        return state_dict

    def settle(self) -> None:
        """Take back state that user code has fetched, replaced or loaded."""
        if (whole := self._in_users_hands()) is not None:
            self._adopt({key: self._cut(key, state) for key, state in whole.items()})

    def state_dict(self) -> dict[str, Any]:
        """What the optimizer would have written without sharding. Other ranks' segments are joined on the host."""
        if self._in_users_hands() is None:
            return self.state_dict_with(self.gather(HOST))
        return self._optimizer.state_dict()

    def state_dict_with(self, whole: Mapping[Any, State]) -> dict[str, Any]:
        """The optimizer's own state dict, if this were the state of the sharded parameters."""
        before, held = self._optimizer.state, self._in_users_hands()
        others = {
            key: state for key, state in (self._unsharded if held is None else held).items() if key not in self._slots
        }
        self._optimizer.state = defaultdict(dict, {**others, **whole})
        try:
            return self._optimizer.state_dict()
        finally:
            self._optimizer.state = before

    @property
    def is_whole_here(self) -> bool:
        return self._in_users_hands() is not None

    def current_shards(self) -> dict[Slot, State]:
        """With what user code has changed since the last step."""
        if (whole := self._in_users_hands()) is None:
            return self.shards
        return {slot: cut for slot in self.slots if (cut := self._cut(slot.param, whole.get(slot.param, {})))}

    def read_whole(self, slot: Slot, name: str) -> Tensor:
        """One element-wise value. No collective is involved."""
        if (whole := self._in_users_hands()) is not None:
            return whole[slot.param][name]
        return self.layout.join(slot, name, [self._read(slot, rank)[name] for rank in self.layout.holders(slot)], HOST)

    def keep(self, slot: Slot, whole: State) -> None:
        """Take a parameter's state back from a step that has had it whole."""
        before, state = self.shards.get(slot, {}), self.layout.cut(slot, whole, copy=False)
        for name, value in state.items():
            if self._placement.offloads_state and is_segment(value):
                reusable = is_segment(before.get(name)) and before[name].dtype == value.dtype
                state[name] = before[name] if reusable else self._placement.state.zeros(value.numel(), value.dtype)
                store(state[name], value)
        self.shards[slot] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a whole state dict, reading only this rank's segments. What is kept is a copy."""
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
            return partial(self._load_whole, tree_map_only(Tensor, copy_of, state_dict))
        group_of = {key: group for group in state_dict["param_groups"] for key in group["params"]}
        cut = {
            key: self._cut(param_of.get(key), self._applicable(param_of.get(key), group_of.get(key), state), copy=True)
            for key, state in state_dict["state"].items()
        }
        return partial(self._load_segments, state_dict, cut, param_of)

    def _load_whole(self, state_dict: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state_dict)
        self.settle()
        self._publish()

    def _publish(self) -> None:
        assert self._peers is not None
        self._peers.publish()

    def _loads_segments(self) -> bool:
        """A loader of the optimizer's own may want whole tensors."""
        return is_ours(self._optimizer) or type(self._optimizer).load_state_dict is Optimizer.load_state_dict

    def _applicable(self, param: Any, group: Any, state: State) -> State:
        """What our optimizers' loader would make of a saved state. torch's Adam gets 8-bit moments in fp32 too."""
        optimizer = self._optimizer
        if not has_rule(optimizer) or param not in self._slots:
            return state
        rule = rule_of(optimizer, optimizer.defaults | group)
        converted = dict(rule.converted(state, self._slots[param].on_meta()))
        return rule.applicable(converted, param.dtype, masters=True) if is_ours(optimizer) else converted

    def _load_segments(self, state_dict: dict[str, Any], cut: dict[Any, State], param_of: dict[Any, Tensor]) -> None:
        optimizer, ours = self._optimizer, is_ours(self._optimizer)
        # Our loader takes only whole tensors, and torch's would move offloaded segments to the device.
        withheld = {
            param_of[key]: {name: state.pop(name) for name in list(state) if ours or is_segment(state[name])}
            for key, state in cut.items()
            if (ours or self._placement.offloads_state) and state and param_of.get(key) in self._slots
        }
        optimizer.load_state_dict(state_dict | {"state": {key: state for key, state in cut.items() if state}})
        for param, segments in withheld.items():
            optimizer.state[param].update(segments)
        self._adopt(optimizer.state)
        self._publish()

    def release(self, device: torch.device, memory: HostMemory | None) -> None:
        whole = self._in_users_hands()
        if memory is not None:
            states: dict[Slot, State] = {}
            for slots in self._buckets:
                states |= whole_states(slots, self.shards, self.layout, memory)
            if whole is None:
                ordered = {slot.param: states[slot] for slot, _ in self._in_order() if slot in states}
                whole = defaultdict(dict, self._unsharded | ordered)
        self._optimizer.state = self.gather(device) if whole is None else whole  # type: ignore[assignment]
        # Lightning and Fabric move all state but `step`, which these optimizers need on the device.
        for slot, group in self._in_order():
            state = self._optimizer.state.get(slot.param, {})
            if (group.get("fused") or group.get("capturable")) and isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(self._device)

    def free_share(self) -> None:
        self.shards = {}
        self.on_move()

    def _in_users_hands(self) -> Mapping[Any, State] | None:
        state: Any = self._optimizer.state
        return state.fetched if state is self._view else state

    def _adopt(self, cut: Mapping[Any, State]) -> None:
        self.shards = {self._slots[key]: state for key, state in cut.items() if key in self._slots and state}
        self._unsharded = {key: state for key, state in cut.items() if key not in self._slots}
        self._view.fetched = None
        self.on_move()
        self._optimizer.state = self._view  # type: ignore[assignment]

    def _connect(self, peers: Peers) -> None:
        self._peers = peers
        self._keys = {slot: peers.offer(partial(self._offer, slot)) for slot in self._slots.values()}

    def _offer(self, slot: Slot) -> State:
        """Peers copies a tensor to the host, but not one inside a list or a dict."""
        state = self.shards.get(slot, {})
        return {name: value if isinstance(value, Tensor) else moved(value, HOST) for name, value in state.items()}

    def _read(self, slot: Slot, rank: int) -> State:
        if rank == self.ranks.rank:
            return self._offer(slot)
        if self._peers is None:
            raise RuntimeError(
                "The optimizer's state has stayed sharded, as it does after a failed run, and for a large model at "
                "stage 3 or with NVMe offload. Use it in a hook such as on_train_end, or call "
                "trainer.save_checkpoint on all ranks."
            )
        return self._peers.read(self._keys[slot], rank)

    def _cut(self, key: Any, state: State, copy: bool = False) -> State:
        slot = self._slots.get(key)
        if slot is None:
            return tree_map_only(Tensor, copy_of, state) if copy else state
        cut = self.layout.cut(slot, state, copy)
        for name in (name for name in cut if is_segment(cut[name])):
            if not self._placement.offloads_state:
                cut[name] = cut[name].to(self._device)
            else:
                cut[name] = put(
                    self._placement.state, cut[name] if is_ours(self._optimizer) else cut[name].to(slot.dtype)
                )
        return cut

    def gather(self, device: torch.device | None = None, copy: bool = False) -> dict[Any, State]:
        device = device or self._device
        whole: dict[Any, State] = defaultdict(dict, self._unsharded)
        with torch.inference_mode(False):
            for slot, group in self._in_order():
                step_device = device if group.get("fused") or group.get("capturable") else torch.device("cpu")
                parts = [self._read(slot, rank) for rank in self.layout.holders(slot)]
                parts = tree_map_only(Tensor, Tensor.clone, parts) if copy else parts
                for name, value in self.layout.whole(slot, parts, device).items():
                    if isinstance(value, Tensor):
                        value = value.to(step_device if name in ("step", "mu_product") else device)
                    whole[slot.param][name] = value
        return whole

    def _in_order(self) -> list[tuple[Slot, dict[str, Any]]]:
        """Each with its group, in the optimizer's order. A parameter that has left its group keeps its state."""
        groups = {param: group for group in self._optimizer.param_groups for param in group["params"]}
        return [(self._slots[param], groups.get(param, {})) for param in groups | self._slots if param in self._slots]
