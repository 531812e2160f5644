"""The Trainer's `State`, where it wraps the model and where it saves and loads."""

import warnings
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from composer.core import Precision, State
from composer.utils import dist
from torch import nn
from torch.optim import Optimizer

from speed_strategy.checkpoint.integrity import require_intact_together
from speed_strategy.composer import _compat, named_state
from speed_strategy.composer.wrapper import SpeedDataParallel
from speed_strategy.config import SpeedConfig
from speed_strategy.ranks import gather_objects
from speed_strategy.runtime import Checkpoints, Runtime, TrainerInfo

_AUTOCAST = {Precision.AMP_BF16: torch.bfloat16, Precision.AMP_FP16: torch.float16}


def is_first_rank() -> bool:
    """Composer takes a lone process's rank from RANK, whatever has set that."""
    return dist.get_global_rank() == 0 or dist.get_world_size() == 1


def require_intact_on_all_ranks(path: str, name: str | None = None) -> None:
    ranks = dist.get_world_size()
    require_intact_together(path, dist.get_global_rank() if ranks > 1 else 0, partial(gather_objects, ranks), name)


class SpeedState(State):
    """`adopt` gives one instance this class. Its checkpoints are those of plain Composer."""

    runtime: Runtime
    # An optimizer whose full state waits off the device.
    optimizer_on_host: Optimizer | None = None
    _checkpoints: Checkpoints
    _stateless: tuple[str, str]
    _hidden_from_ddp: list[nn.Parameter] | None = None

    @classmethod
    def adopt(
        cls, state: State, config: SpeedConfig, timeout: timedelta | None, algorithm: type, callback: type
    ) -> None:
        """`algorithm` and `callback` are the classes of ours that the Trainer has, and that have no state."""
        state.__class__ = cls
        timeout = timeout or _compat.dist_timeout(state)
        state.runtime = Runtime(config, partial(_trainer_info, state, timeout))
        state._checkpoints = Checkpoints(state.runtime)
        state._stateless = algorithm.__qualname__, callback.__qualname__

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
    def bare_model(self) -> nn.Module:
        return self.model.module if isinstance(self.model, SpeedDataParallel) else self.model

    def get_model_state_dict(self) -> dict[str, Any]:
        if not self.runtime.is_running:
            return super().get_model_state_dict()
        prefix = "module." if self.model is not self.bare_model else ""
        full = self._checkpoints.builder().model_state(self.model)
        return {named_state.plain_name(name.removeprefix(prefix)): value for name, value in full.items()}

    def get_optim_state_dict(self) -> dict[str, Any]:
        (optimizer,) = self.optimizers
        if (numbered := self._checkpoints.builder().optimizer_state(optimizer)) is None:
            numbered = optimizer.state_dict()
        return {type(optimizer).__qualname__: numbered and named_state.name(numbered, optimizer, self.bare_model)}

    @property
    def load_monolith_rank0_only(self) -> bool:
        """All ranks look this up just before they read a checkpoint."""
        if (paths := _compat.checkpoint_about_to_be_read()) is not None:
            require_intact_on_all_ranks(*paths)
        return super().load_monolith_rank0_only

    def load_model_state(self, *args: Any, **kwargs: Any) -> None:
        with self._checkpoints.writing_weights():
            super().load_model_state(*args, **kwargs)

    def load_optim_state(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        (optimizer,) = self.optimizers
        kind = type(optimizer).__qualname__
        if kind not in state_dict["optimizers"]:
            warnings.warn(f"The checkpoint has no state for {kind}, which starts afresh.", stacklevel=2)
            return
        numbered = named_state.number(state_dict["optimizers"][kind], optimizer, self.bare_model)
        if self.runtime.shards(optimizer):
            self._checkpoints.read_optimizer(optimizer, numbered)()
        elif not self.runtime.is_running and type(optimizer).load_state_dict is Optimizer.load_state_dict:
            named_state.load_on_host(numbered, optimizer)
            self.optimizer_on_host = optimizer
        else:
            optimizer.load_state_dict(numbered)

    def load_state_dict(self, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # Neither has any state, so Composer needn't warn that a checkpoint from a plain run lacks it.
        algorithm, callback = self._stateless
        if isinstance(state.get("algorithms"), list):
            state = state | {"algorithms": [*state["algorithms"], (algorithm, {})]}
        if isinstance(state.get("callbacks"), dict):
            state = state | {"callbacks": state["callbacks"] | {callback: {}}}
        super().load_state_dict(state, *args, **kwargs)


def _trainer_info(state: State, timeout: timedelta) -> TrainerInfo:
    return TrainerInfo(
        device=_compat.device_of(state),
        rank=0 if is_first_rank() else dist.get_global_rank(),
        world_size=dist.get_world_size(),
        precision=state.precision.value,
        autocast_dtype=_AUTOCAST.get(state.precision),
        timeout=timeout,
    )
