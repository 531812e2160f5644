"""The half of the strategy that saves and loads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.optimizer_state import ShardedState
from speed_strategy.zero.scratch import Scratch
from speed_strategy.zero.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.starting import give_values, shards_weights


class CheckpointingStrategy(DDPStrategy):
    config: SpeedConfig
    _engine: Engine | None

    def _scratch(self) -> Scratch | None:
        return Scratch(self.config) if shards_weights(self.config, self.root_device, self.world_size) else None

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        scratch = self._scratch()
        with scratch.building() if scratch else nullcontext():
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._engine is None:
            return super().lightning_module_state_dict()
        return self._engine.model_state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if self._engine is None:
            # Loading into a meta tensor would do nothing.
            give_values(self.lightning_module, self._scratch(), self.is_global_zero)
        with self.model_sharded_context() if self._engine is None else nullcontext():
            super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        if (parked := ShardedState.parked_in(optimizer)) is not None:
            return parked.parked_state_dict()
        sharded = self._sharded(optimizer)
        if sharded is None:
            return super().optimizer_state(optimizer)
        # Only the first rank writes the file.
        return sharded.state.state_dict() if self.is_global_zero else {}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            sharded = self._sharded(optimizer)
            if sharded is None:
                optimizer.load_state_dict(state)
                _optimizers_to_device([optimizer], self.root_device)
            else:
                sharded.state.load_state_dict(state)

    def _sharded(self, optimizer: Optimizer) -> ShardedOptimizer | None:
        return self._engine.partition.sharded.get(optimizer) if self._engine else None
