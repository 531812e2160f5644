"""The half of Fabric's strategy that saves and loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.strategies.strategy import _validate_keys_for_strict_loading
from lightning.fabric.utilities.types import _PATH, _Stateful
from torch import Tensor, nn
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder, gather_objects
from speed_strategy.checkpoint.errors import raising_together
from speed_strategy.checkpoint.integrity import WHOLE, Part, checking_download, part_of, require_intact_if_local
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.sharded.background import Background
from speed_strategy.checkpoint.trees import Path
from speed_strategy.config import SpeedConfig
from speed_strategy.fabric.collectives import MeetingStrategy
from speed_strategy.fabric.wrapper import SpeedModule
from speed_strategy.zero.offload.mmap_weights import MmapWeights
from speed_strategy.zero.params.init import give_values, shards_weights
from speed_strategy.zero.state_dict import load as rewriting
from speed_strategy.zero.state_dict.lazy_tensor import copy_of


class CheckpointingStrategy(MeetingStrategy):
    config: SpeedConfig
    _background: Background | None = None
    # Set while a save collects state dicts.
    _builder: StateDictBuilder | None = None
    _saves = 0

    # Saving

    def save_checkpoint(
        self,
        path: _PATH,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if self.config.checkpoint == "sharded":
            self._meet()
        builder = self._builder = StateDictBuilder(self.config, self._engine, self.global_rank, self.world_size)
        try:
            checkpoint = self._convert_stateful_objects_in_state(state, filter or {})
        finally:
            self._builder = None
        if self.config.checkpoint == "sharded":
            save, self._saves = builder.plan_folder(checkpoint, path, storage_options, self.broadcast), self._saves + 1
            save.write() if self._background is None else self._background.write(save, self._saves)
        elif self.is_global_zero and self._has_own_io() and storage_options is None:
            storage.save_file(checkpoint, Location.of(path))
        elif self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return _bare(module).state_dict() if self._builder is None else self._builder.model_state(_bare(module))

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """This is also `optimizer.state_dict()`, which one rank may call alone."""
        if self._builder is not None and (state := self._builder.optimizer_state(optimizer)) is not None:
            return state
        if (engine := self._engine) is not None and engine.shards(optimizer):
            on_host = engine.may_not_fit or engine.partition.placement.offloads_state
            return engine.partition.sharded[optimizer].state.live_state_dict(on_host)
        return super().get_optimizer_state(optimizer)

    # Loading

    def load_checkpoint(
        self, path: _PATH, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if self._background is not None:
            self._background.finish()
        # This is `load_raw`, which one rank may call alone. `load` ends in a barrier.
        if isinstance(state, nn.Module | Optimizer):
            together = self._engine is not None and self._engine.may_not_fit and self._is_set_up(state)
            part = self._part_of(path) if together else WHOLE
            with self._raising_together() if together else nullcontext():
                saved = self._open(path, weights_only, partial(_stays, state), part)
            self._load_into(state, saved, strict, together)
            return {}
        targets, part = dict(state or {}), self._part_of(path)
        with self._raising_together():
            checkpoint = self._open(path, weights_only, lambda at: _stays(targets.get(at[0]), at[1:]), part)
            _validate_keys_for_strict_loading(targets.keys(), checkpoint.keys(), strict=strict)
        for name in (name for name in targets if name in checkpoint):
            if isinstance(targets[name], _Stateful):
                together = self._is_set_up(targets[name])
                with self._raising_together() if together else nullcontext():
                    self._load_into(targets[name], checkpoint.pop(name), strict, together)
            else:
                state[name] = checkpoint.pop(name)
        return checkpoint

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        self._load_into(module, state_dict, strict, together=False)

    def _is_set_up(self, target: object) -> bool:
        if (engine := self._engine) is None:
            return False
        if isinstance(target, nn.Module):
            return not set(engine.model.parameters()).isdisjoint(target.parameters())
        return isinstance(target, Optimizer) and engine.shards(target)

    def _part_of(self, path: _PATH) -> Part:
        self._meet()
        return part_of(path, self.global_rank, partial(gather_objects, self.world_size))

    def _open(
        self, path: _PATH, weights_only: bool | None, stays: Callable[[Path], bool], part: Part
    ) -> dict[str, Any]:
        if str(path).startswith(("http://", "https://")):
            with checking_download(str(path)):
                # Lightning would trust a download.
                return self.checkpoint_io.load_checkpoint(path, weights_only=weights_only is not False)
        if self._has_own_io():
            return storage.load(Location.of(path), weights_only, stays, part)
        require_intact_if_local(path, part)
        return self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)

    def _load_into(self, target: Any, saved: dict[str, Any], strict: bool, together: bool) -> None:
        engine = self._engine
        if isinstance(target, nn.Module) and engine is not None and together:
            rewriting.load_state_dict(engine, _bare(target), saved, strict)
        elif isinstance(target, nn.Module):
            # Loading into a meta tensor would do nothing.
            give_values(target, self._mmap(), initialises=True)
            with self._building():
                _bare(target).load_state_dict(saved, strict=strict)
        elif isinstance(target, Optimizer) and engine is not None and together:
            with self._raising_together():
                load = engine.partition.sharded[target].state.prepare_to_load(saved)
            load()
        else:
            target.load_state_dict(tree_map_only(Tensor, copy_of, saved) if isinstance(target, Optimizer) else saved)

    # What both need

    def _has_own_io(self) -> bool:
        return type(self.checkpoint_io) is TorchCheckpointIO

    def _mmap(self) -> MmapWeights | None:
        return MmapWeights(self.config) if shards_weights(self.config, self.root_device, self.world_size) else None

    def _building(self) -> AbstractContextManager:
        return nullcontext() if (mmap := self._mmap()) is None else mmap.building()

    def _raising_together(self) -> AbstractContextManager[None]:
        return raising_together(partial(gather_objects, self.world_size))


def _bare(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, SpeedModule) else module


def _stays(target: object, within: Path) -> bool:
    if isinstance(target, nn.Module):
        return storage.is_weight(within)
    return isinstance(target, Optimizer) and within[:1] == ("state",)
