"""The Trainer's `State`, where it wraps the model and where it saves and loads."""

import sys
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from composer.core import State
from composer.utils import dist
from composer.utils.checkpoint import _restore_checkpoint
from torch import nn

from speed_strategy.checkpoint.builder import gather_objects
from speed_strategy.checkpoint.integrity import require_intact_together
from speed_strategy.composer import named_state
from speed_strategy.composer.wrapper import SpeedDataParallel
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.optim.state import ShardedState

if TYPE_CHECKING:
    from speed_strategy.composer.driver import SpeedDriver


def is_first_rank() -> bool:
    """Composer takes a lone process's rank from RANK, whatever has set that."""
    return dist.get_global_rank() == 0 or dist.get_world_size() == 1


def require_intact_on_all_ranks(path: str, name: str | None = None) -> None:
    ranks = dist.get_world_size()
    require_intact_together(path, dist.get_global_rank() if ranks > 1 else 0, partial(gather_objects, ranks), name)


class SpeedState(State):
    """`adopt` gives one instance this class. Its checkpoints are those of plain Composer."""

    _driver: "SpeedDriver"
    _hidden_from_ddp: list[nn.Parameter] | None = None

    @classmethod
    def adopt(cls, state: State, driver: "SpeedDriver") -> None:
        state.__class__ = cls
        state._driver = driver

    def forestall_ddp(self) -> None:
        """The Trainer is about to assign `model` its DDP. It builds none around a model with nothing to train."""
        self._hidden_from_ddp = [param for param in self.model.parameters() if param.requires_grad]
        for param in self._hidden_from_ddp:
            param.requires_grad_(False)

    @property
    def model(self) -> Any:
        return vars(self)["model"]

    @model.setter
    def model(self, model: nn.Module) -> None:
        trainable, self._hidden_from_ddp = self._hidden_from_ddp, None
        for param in trainable or ():
            param.requires_grad_(True)
        self.__dict__["model"] = SpeedDataParallel(model) if trainable else model

    @property
    def engine(self) -> Engine | None:
        return self._driver.engine

    @property
    def bare_model(self) -> nn.Module:
        return self.model.module if isinstance(self.model, SpeedDataParallel) else self.model

    def get_model_state_dict(self) -> dict[str, Any]:
        if (engine := self._driver.engine) is None:
            return super().get_model_state_dict()
        prefix = "module." if self.model is not self.bare_model else ""
        full = engine.model_state_dict(self.model)
        return {named_state.plain_name(name.removeprefix(prefix)): value for name, value in full.items()}

    def get_optim_state_dict(self) -> dict[str, Any]:
        (optimizer,) = self.optimizers
        if (left_sharded := ShardedState.left_sharded_in(optimizer)) is not None:
            numbered = left_sharded.left_sharded_state_dict()
        elif (sharded := self._sharded()) is None:
            numbered = optimizer.state_dict()
        else:
            # Only the first rank writes the file.
            numbered = sharded.state.state_dict() if is_first_rank() else {}
        return {type(optimizer).__qualname__: numbered and named_state.name(numbered, optimizer, self.bare_model)}

    @property
    def load_monolith_rank0_only(self) -> bool:
        """All ranks look this up just before they read a checkpoint, downloaded and unpacked. No event has it."""
        if (caller := sys._getframe(1)).f_code is _restore_checkpoint.__code__:
            # That file is a temporary one, even for a local checkpoint. The user knows the path of the call before.
            require_intact_on_all_ranks(
                caller.f_locals["composer_states_filepath"], sys._getframe(2).f_locals.get("path")
            )
        return super().load_monolith_rank0_only

    def load_model_state(self, *args: Any, **kwargs: Any) -> None:
        with self._driver.writing_weights():
            super().load_model_state(*args, **kwargs)

    def load_optim_state(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        (optimizer,) = self.optimizers
        kind = type(optimizer).__qualname__
        if kind not in state_dict["optimizers"]:
            warnings.warn(f"The checkpoint has no state for {kind}, which starts afresh.", stacklevel=2)
            return
        numbered = named_state.number(state_dict["optimizers"][kind], optimizer, self.bare_model)
        if (sharded := self._sharded()) is not None:
            sharded.state.load_state_dict(numbered)
        elif self._driver.engine is None and type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            named_state.load_on_host(numbered, optimizer)
            self._driver.state_on_host = optimizer
        else:
            optimizer.load_state_dict(numbered)

    def load_state_dict(self, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # Neither has any state, so Composer needn't warn that a checkpoint from a plain run lacks it.
        if isinstance(state.get("algorithms"), list):
            state = state | {"algorithms": [*state["algorithms"], (self._driver.algorithm_name, {})]}
        if isinstance(state.get("callbacks"), dict):
            state = state | {"callbacks": state["callbacks"] | {type(self._driver).__qualname__: {}}}
        super().load_state_dict(state, *args, **kwargs)

    def _sharded(self) -> ShardedOptimizer | None:
        engine = self._driver.engine
        return engine.partition.sharded.get(self.optimizers[0]) if engine else None
