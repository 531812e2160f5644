"""The part of Fabric's strategy that saves and loads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder
from speed_strategy.checkpoint.notes import KEY, notes_in, parameter_names, renumbered, with_notes
from speed_strategy.checkpoint.trees import Path
from speed_strategy.runtime import Checkpoints, PathLike

from ._compat import Stateful, validate_keys
from .collectives import ConnectingStrategy
from .wrapper import SpeedModule


class CheckpointingStrategy(ConnectingStrategy):
    checkpoints: Checkpoints
    # Set while a save collects state dicts.
    _builder: StateDictBuilder | None = None
    _saves = 0

    # Saving

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if self.config.checkpoint == "sharded":
            self._meet()
        builder = self._builder = self.checkpoints.builder()
        try:
            checkpoint = self._convert_stateful_objects_in_state(state, filter or {})
        finally:
            self._builder = None
        if self.config.checkpoint == "sharded":
            models = _models_in(state)
            names = {key: parameter_names(models, each) for key, each in state.items() if isinstance(each, Optimizer)}
            checkpoint, self._saves = with_notes(checkpoint, parameters_by_key=names), self._saves + 1
            self.checkpoints.save_folder(builder, checkpoint, path, storage_options, self.broadcast, self._saves)
        elif self.is_global_zero:
            self._write_file(checkpoint, path, storage_options)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return _bare(module).state_dict() if self._builder is None else self._builder.model_state(_bare(module))

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """This is also `optimizer.state_dict()`, which one rank may call alone."""
        state = None if self._builder is None else self._builder.optimizer_state(optimizer)
        if state is None:
            state = self.checkpoints.live_optimizer_state(optimizer)
        return super().get_optimizer_state(optimizer) if state is None else state

    # Loading

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        # This is `load_raw`, which one rank may call alone. `load` ends in a barrier.
        if isinstance(state, nn.Module | Optimizer):
            together = self.runtime.may_not_fit and self.runtime.holds(state)
            self._load_into(state, self._open(path, weights_only, together, partial(_stays, state)), strict, together)
            return {}
        targets = dict(state or {})
        checkpoint = self._open(path, weights_only, True, lambda at: _stays(targets.get(at[0]), at[1:]))
        names = notes_in(checkpoint, "parameters_by_key") or {}
        if names:
            del checkpoint[KEY]
        with self.checkpoints.raising_together():
            validate_keys(targets.keys(), checkpoint.keys(), strict=strict)
        for key, target in ((key, target) for key, target in targets.items() if key in checkpoint):
            saved = checkpoint.pop(key)
            if isinstance(target, Optimizer) and names.get(key):
                saved = renumbered(saved, names[key], _models_in(targets), target)
            if isinstance(target, Stateful):
                together = self.runtime.holds(target)
                with self.checkpoints.raising_together(together):
                    self._load_into(target, saved, strict, together)
            else:
                state[key] = saved
        return checkpoint

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        self._load_into(module, state_dict, strict, together=False)

    def _open(
        self, path: PathLike, weights_only: bool | None, together: bool, stays: Callable[[Path], bool]
    ) -> dict[str, Any]:
        if together:
            self._meet()
        load = self.checkpoint_io.load_checkpoint
        return self.checkpoints.open(path, weights_only, together, load, self._has_own_io, stays=stays)

    def _load_into(self, target: Any, saved: dict[str, Any], strict: bool, together: bool) -> None:
        if isinstance(target, nn.Module):
            self.checkpoints.load_model(_bare(target), saved, strict, together)
        elif isinstance(target, Optimizer):
            with self.checkpoints.raising_together(together):
                load = self.checkpoints.read_optimizer(target, saved, together)
            load()
        else:
            target.load_state_dict(saved)


def _bare(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, SpeedModule) else module


def _models_in(state: Mapping[str, Any]) -> nn.Module:
    """A module in which each parameter's name starts with the key of its model."""
    models = {str(key): _bare(each) for key, each in state.items() if isinstance(each, nn.Module)}
    # A key may be any text, which the name of a submodule may not.
    return nn.ModuleDict({f"[{key.replace('.', '/')}]": model for key, model in models.items()})


def _stays(target: object, within: Path) -> bool:
    if isinstance(target, nn.Module):
        return storage.is_weight(within)
    return isinstance(target, Optimizer) and within[:1] == ("state",)
