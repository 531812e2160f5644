"""Applies a DeepSpeed config to the Trainer's state. What the Trainer leaves at its default, the config may set."""

import math

from composer.algorithms import GradientClipping
from composer.core import Event, Precision, State, TimeUnit
from composer.devices import DeviceCPU, DeviceGPU
from composer.loggers import Logger
from composer.optim import DecoupledSGDW
from composer.utils import dist

from speed_strategy._logging import notice
from speed_strategy.composer._compat import device_of
from speed_strategy.composer.data_algorithms import Curriculum, SequenceLengthWarmup
from speed_strategy.composer.sequence_groups import group_size
from speed_strategy.composer.token_dropping import TokenDropping
from speed_strategy.deepspeed_config import Translation
from speed_strategy.deepspeed_config.precision import MIXED, GradScaler
from speed_strategy.deepspeed_config.scheduler import ConfigScheduler

_MIXED = {"fp16": Precision.AMP_FP16, "bf16": Precision.AMP_BF16}


class TrainerSettings:
    def __init__(self, config: Translation) -> None:
        self._config = config
        self._chose_microbatch = False

    def at_init(self, state: State, logger: Logger) -> None:
        config = self._config
        self._chose_microbatch = state.device_train_microbatch_size is not None or state.auto_microbatching
        self._set_precision(state)
        if config.optimizer is not None:
            if _is_composers_default(state):
                state.optimizers = [config.optimizer.build(state.model)]
                notice(f"the optimizer is {config.optimizer.name}, from {config.source.name}")
            config.optimizer.check(state.optimizers[0], "the Trainer's optimizer")
        kinds = (Curriculum, SequenceLengthWarmup, TokenDropping)
        added = config.build_techniques(kinds, state.algorithms, "Trainer(algorithms=)")
        clippers = [algorithm for algorithm in state.algorithms if isinstance(algorithm, GradientClipping)]
        for clipper in clippers:
            kind, threshold = clipper.clipping_type, clipper.clipping_threshold
            described = f"the Trainer has GradientClipping({kind!r}, {threshold})"
            config.check_clipping(threshold if kind == "norm" else None, described)
        if not clippers:
            added += [GradientClipping("norm", config.clipping)] if config.clipping else []
            config.note_if_unclipped()
        state.algorithms = [*state.algorithms, *added]
        for algorithm in added:
            if algorithm.match(Event.INIT, state):
                algorithm.apply(Event.INIT, state, logger)
        for line in config.report():
            notice(line)

    def set_scaler(self, state: State) -> None:
        rule, scaler = self._config.precision.loss_scale, state.scaler
        stock = type(scaler).__name__ == "GradScaler" and not isinstance(scaler, GradScaler)
        if rule is not None and stock and state.precision == Precision.AMP_FP16:
            state.scaler = GradScaler(device_of(state).type, rule)

    def at_fit_start(self, state: State) -> None:
        """`fit` can change all of these."""
        self._check_precision(state)
        self.set_scaler(state)
        self._set_microbatch(state)
        if (scheduler := self._config.scheduler) is None:
            return
        if any(not isinstance(each, ConfigScheduler) for each in state.schedulers):
            scheduler.give_way_to("the Trainer")
        else:
            schedule = scheduler.schedule(lambda: _total_steps(state))
            state.schedulers = [ConfigScheduler(state.optimizers[0], schedule, int(state.timestamp.batch))]

    def _set_precision(self, state: State) -> None:
        precision = self._config.precision
        default = Precision.AMP_FP16 if isinstance(state.device, DeviceGPU) else Precision.FP32
        if state.precision == default and precision.wanted:
            if isinstance(state.device, DeviceCPU):
                precision.check("32-true", "Composer has no mixed precision on the CPU")
            state.precision = _MIXED[precision.wanted]
        elif state.precision == default and precision.rules_out("fp16"):
            state.precision = Precision.FP32
        self._check_precision(state)

    def _check_precision(self, state: State) -> None:
        precision = next((MIXED[dtype] for dtype, name in _MIXED.items() if name == state.precision), "32-true")
        self._config.precision.check(precision, f"the Trainer has precision={state.precision.value!r}")

    def _set_microbatch(self, state: State) -> None:
        """Composer's DataLoader gives a rank's whole batch for a step, which the Trainer splits."""
        batches, ranks = self._config.batches, dist.get_world_size() // group_size(state)
        if not (batches.total or batches.micro or batches.accumulation):
            return
        micro, accumulation = batches.implied(ranks)
        loader = getattr(state.dataloader, "original", state.dataloader)
        size = getattr(loader, "batch_size", None)
        if not self._chose_microbatch and state.device_train_microbatch_size == size and size is not None:
            state.device_train_microbatch_size = micro or math.ceil(size / (accumulation or 1))
        chosen = state.device_train_microbatch_size
        batches.check_micro_batch(chosen, f"the Trainer has device_train_microbatch_size={chosen}")
        if size is not None:
            described = f"the DataLoader has batch_size={size}"
            batches.check_total(size * ranks, f"{described} on {ranks} ranks")
            batches.check_accumulation(size / chosen, ranks, f"{described}, in micro-batches of {chosen}")


def _is_composers_default(state: State) -> bool:
    """The Trainer makes this one when it is given none."""
    if len(state.optimizers) != 1 or type(optimizer := state.optimizers[0]) is not DecoupledSGDW:
        return not state.optimizers
    return [optimizer.defaults[name] for name in ("lr", "momentum", "weight_decay")] == [0.1, 0, 0]


def _total_steps(state: State) -> int | None:
    duration = state.max_duration
    if duration.unit == TimeUnit.EPOCH and state.dataloader_len is not None:
        return duration.value * int(state.dataloader_len)
    return duration.value if duration.unit == TimeUnit.BATCH else None
