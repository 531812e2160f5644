"""PyTorch Lightning's private names, and the package that they come from. pyproject.toml caps its version to match.

Other modules take Lightning from here, as `pl`, so that they serve the standalone package too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from speed_strategy.overrides import override, overriding

if TYPE_CHECKING or __name__ == "speed_strategy.lightning._compat":
    import lightning.pytorch as pl

    from speed_strategy.fabric import _compat as fabric
    from speed_strategy.fabric.base import SpeedStrategyBase
else:
    import pytorch_lightning as pl

    from speed_strategy.lightning_fabric import _compat as fabric
    from speed_strategy.lightning_fabric.base import SpeedStrategyBase

__all__ = ["SpeedStrategyBase", "fabric", "pl"]

# The private members that we use or override, by class.
MEMBERS = {
    "LightningModule": "_trainer",
    "Trainer": "_checkpoint_connector _default_root_dir _logger_connector _results _signal_connector _teardown",
    "callbacks.ModelCheckpoint": "_link_checkpoint _remove_checkpoint",
    "core.optimizer.LightningOptimizer": "_optimizer",
    "loops._FitLoop": "_combined_loader _data_fetcher _should_accumulate",
    "loops._TrainingEpochLoop": "_broadcast_sigterm_tensor _is_training_done _should_check_val_fx",
    "plugins.Precision": "_after_closure",
    "strategies.DDPStrategy": "_configure_launcher _ddp_kwargs _get_process_group_backend _launcher _layer_sync "
    "_optimizers _precision_plugin _start_method _timeout",
    "trainer.call": "_interrupt",
    "trainer.connectors.accelerator_connector": "_IS_INTERACTIVE",
    "trainer.connectors.accelerator_connector._AcceleratorConnector": "_check_config_and_set_final_flags",
    "trainer.connectors.checkpoint_connector._CheckpointConnector": "_ckpt_path _loaded_checkpoint "
    "_restore_modules_and_callbacks",
    "trainer.connectors.logger_connector._LoggerConnector": "_first_loop_iter",
    "trainer.connectors.signal_connector._SignalConnector": "_original_handlers _sigterm_notifier_fn "
    "_slurm_sigusr_handler_fn",
    "trainer.setup": "_val_check_time_interval",
}

AutomaticOptimization: Any = fabric.find(pl, "loops.optimization._AutomaticOptimization")
CheckpointConnector: Any = fabric.find(pl, "trainer.connectors.checkpoint_connector._CheckpointConnector")
EpochLoop: Any = fabric.find(pl, "loops._TrainingEpochLoop")
FitLoop: Any = fabric.find(pl, "loops._FitLoop")
LRFinderCallback: Any = fabric.find(pl, "tuner.lr_finder._LRCallback")
MultiProcessingLauncher: Any = fabric.find(pl, "strategies.launchers._MultiProcessingLauncher")
PrefetchDataFetcher: Any = fabric.find(pl, "loops.fetchers._PrefetchDataFetcher")
SignalConnector: Any = fabric.find(pl, "trainer.connectors.signal_connector._SignalConnector")
_accelerator_connector = fabric.find(pl, "trainer.connectors.accelerator_connector")
parse_optimizers = fabric.find(pl, "core.optimizer._configure_optimizers")
# The name of the barrier that follows a resume, once Lightning has dropped the checkpoint.
AFTER_RESUME = "_CheckpointConnector.resume_end"


def install(strategy_class: type[Any]) -> None:
    """Wrap two members of the Trainer's connector, which then differ only for a strategy of this class."""
    connector = _accelerator_connector._AcceleratorConnector
    fabric.note_precision_argument(connector)
    stock = connector.is_distributed.fget

    def is_distributed(self: Any) -> bool:
        # Lightning takes every `DDPStrategy` for distributed, and then refuses `scale_batch_size`.
        return not (isinstance(self.strategy, strategy_class) and self.strategy.is_alone) and stock(self)

    connector.is_distributed = property(is_distributed)


def adopt(part: object, ours: type) -> None:
    """Give a part of the Trainer our subclass of its class. One of the user's own class stays as it is."""
    if type(part) is ours.__base__:
        part.__class__ = ours


def in_notebook() -> bool:
    return _accelerator_connector._IS_INTERACTIVE


def bare_optimizer(optimizer: Optimizer) -> Optimizer:
    """The user's own, if this is Lightning's wrapper."""
    return getattr(optimizer, "_optimizer", optimizer)


def ddp_options(strategy: Any) -> dict[str, Any]:
    return strategy._ddp_kwargs


# The fit loop


def is_accumulating(trainer: pl.Trainer) -> bool:
    """Whether more micro-batches follow this one before the step."""
    return trainer.fit_loop._should_accumulate()


def validates_by_time(trainer: pl.Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def forget_loader(trainer: pl.Trainer) -> None:
    trainer.fit_loop._combined_loader = None


def data_fetcher(trainer: pl.Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def logged_metrics(trainer: pl.Trainer) -> dict[str, Any]:
    """What the module has logged in the loop under way. `callback_metrics` would mix training and validation."""
    return trainer._logger_connector.metrics["log"]


def is_between_loops(trainer: pl.Trainer) -> bool:
    """Whether Lightning would now compute the metrics of an epoch, and not those of a batch."""
    return trainer._logger_connector._first_loop_iter is None


def forget_metrics(trainer: pl.Trainer) -> None:
    if trainer._results is not None:
        trainer._results.clear()


# Exceptions and signals


@contextmanager
def wrapping_interrupt(wrapper: Callable[[Callable[..., None], pl.Trainer, BaseException], None]) -> Iterator[None]:
    """`wrapper` gets the function by which Lightning tells callbacks of an exception, and its arguments."""
    with overriding(pl.trainer.call, _interrupt=partial(wrapper, pl.trainer.call._interrupt)):
        yield


def tear_down(trainer: pl.Trainer) -> None:
    trainer._teardown()


def signal_connector(trainer: pl.Trainer) -> Any:
    return trainer._signal_connector


def handlers_to_restore(trainer: pl.Trainer) -> dict[Any, Any]:
    return trainer._signal_connector._original_handlers


def ignore_sigterm(trainer: pl.Trainer) -> None:
    override(trainer._signal_connector, _sigterm_notifier_fn=lambda *_: None)


def save_and_requeue(trainer: pl.Trainer, signal: Any) -> None:
    """What Lightning does on SLURM's signal, whichever handler is in place."""
    SignalConnector._slurm_sigusr_handler_fn(trainer._signal_connector, signal, None)


# Checkpoints


def checkpoint_connector(trainer: pl.Trainer) -> Any:
    return trainer._checkpoint_connector


def set_root_dir(trainer: pl.Trainer, path: str) -> None:
    trainer._default_root_dir = path  # type: ignore[attr-defined]


def is_resumed_from(module: pl.LightningModule | None, source: object, is_running: bool) -> bool:
    """Whether `source` is the path that the Trainer is about to resume from, or the checkpoint that it has read."""
    trainer = None if module is None else module._trainer
    if trainer is None or trainer.state.status != pl.trainer.states.TrainerStatus.RUNNING:
        return False
    connector = trainer._checkpoint_connector
    about_to_load = not is_running and not connector._loaded_checkpoint
    return source is (connector._ckpt_path if about_to_load else connector._loaded_checkpoint)


def replacing_links(
    callback: pl.callbacks.ModelCheckpoint, remove: Callable[..., None], link: Callable[..., None]
) -> AbstractContextManager[None]:
    """Meanwhile the callback removes and links files through these. Both get its own way to remove one, first."""
    own = callback._remove_checkpoint
    return overriding(callback, _remove_checkpoint=partial(remove, own), _link_checkpoint=partial(link, own))
