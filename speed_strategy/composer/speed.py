"""`Trainer(algorithms=[Speed()])`."""

from collections.abc import Callable
from dataclasses import fields
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from composer.core import Algorithm, Event, State
from composer.loggers import Logger
from torch import nn

from speed_strategy.composer import optimizers, refusals
from speed_strategy.composer.deepspeed import TrainerSettings
from speed_strategy.composer.driver import SpeedDriver
from speed_strategy.composer.sequence_groups import count_batch_once
from speed_strategy.composer.state import SpeedState, is_first_rank
from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import ConfigLike, configure
from speed_strategy.hosts import environment
from speed_strategy.hosts.launchers import composer_variables
from speed_strategy.hosts.rendezvous import choose_interface_alone, gloo_variables
from speed_strategy.runtime import build_in_files

M = TypeVar("M", bound=nn.Module)


class Speed(Algorithm):
    """Trains what Composer's DDP trains, to the same result, with ZeRO partitioning and fused kernels.

    `options` are the fields of `SpeedConfig`, such as `stage`. `timeout` defaults to the Trainer's `dist_timeout`.
    `find_unused_parameters` has no effect, since unused parameters always work.
    `config` is a DeepSpeed config: see docs/guides/deepspeed.md.
    """

    def __init__(
        self,
        *,
        timeout: timedelta | None = None,
        find_unused_parameters: bool = True,
        config: ConfigLike | None = None,
        **options: Any,
    ) -> None:
        refusals.check_options(options)
        self.config, deepspeed = configure(options, config, Speed.__init__.__kwdefaults__ or ())
        refusals.check_options(vars(self.config))
        self._settings = TrainerSettings(deepspeed)
        if not isinstance(timeout, timedelta | None):
            raise TypeError(f"timeout must be a datetime.timedelta, but is {timeout!r}.")
        self._timeout = timeout
        self._before_surgery: set[nn.Parameter] = set()
        optimizers.register()
        # The Trainer makes the default process group before any algorithm runs.
        choose_interface_alone()
        environment.set_for_run(**gloo_variables())

    def __repr__(self) -> str:
        plain = SpeedConfig(stage=self.config.stage)
        changed = [f.name for f in fields(plain) if getattr(plain, f.name) != getattr(self.config, f.name)]
        return f"Speed({', '.join(f'{name}={getattr(self.config, name)!r}' for name in ('stage', *changed))})"

    def build(self, make_model: Callable[[], M]) -> M:
        """Call `make_model` so that the model needs to fit neither in memory nor on the device. It is for stage 3.

        Large weights are kept in temporary files until they are sharded. Weights on the meta device get values.
        """
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError("build takes a function that makes the model, as in speed.build(lambda: MyModel()).")
        if self.config.stage in (1, 2):
            raise ValueError(f"build needs stage=3, but stage={self.config.stage}, where every rank has all weights.")
        model = build_in_files(self.config, make_model, initialises=is_first_rank())
        # The Trainer moves the model to its device before any algorithm has a say.
        vars(model)["to"] = partial(_to_all_but_a_device, model)
        return model

    def match(self, event: Event, state: State) -> bool:
        if event == Event.INIT:
            # Composer asks all algorithms before it applies any, so no surgery has been done yet.
            self._before_surgery = set(state.model.parameters())
        if event == Event.FIT_START and self.config.sequence_parallel > 1:
            next(each for each in state.callbacks if isinstance(each, SpeedDriver)).divide_data(state)
        if event == Event.BATCH_END:
            return self.config.sequence_parallel > 1
        return event in (Event.INIT, Event.BEFORE_LOAD, Event.FIT_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.BEFORE_LOAD:
            self._settings.set_scaler(state)
        elif event == Event.FIT_START:
            self._settings.at_fit_start(state)
        elif event == Event.BATCH_END:
            count_batch_once(state)
        else:
            self._take_over(state, logger)

    def _take_over(self, state: State, logger: Logger) -> None:
        if isinstance(state, SpeedState):
            raise ValueError("algorithms has Speed twice. Keep one, with all the options.")
        refusals.check_trainer(state)
        self._settings.at_init(state, logger)
        environment.set_for_run(**gloo_variables(), **composer_variables())
        if getattr(vars(state.model).get("to"), "func", None) is _to_all_but_a_device:
            del state.model.to
        SpeedState.adopt(state, self.config, self._timeout, type(self), SpeedDriver)
        state.callbacks.append(SpeedDriver(self._before_surgery))
        self._before_surgery = set()


def _to_all_but_a_device(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    only_moves = len(args) == 1 and not kwargs and isinstance(args[0], torch.device)
    return model if only_moves else type(model).to(model, *args, **kwargs)
