"""`Packing` for Lightning."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor

from speed_strategy.data.packing.options import Packer, PackingOptions
from speed_strategy.overrides import overriding
from speed_strategy.sequence_parallel import running_whole

from ._compat import pl
from .data_callbacks import DataCallback


class Packing(PackingOptions, DataCallback):
    """Puts several whole samples in each row, and keeps them apart."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packer": None}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._close_packer()
        plugin = trainer.precision_plugin
        step = partial(_loss_of, trainer, plugin.train_step_context)
        self._packer = Packer(self.row_length, pl_module, step, trainer.strategy.root_device, trainer.world_size)
        # Not from the batch's start, since other callbacks may then run the model on other data.
        in_step = partial(_with_rows, self._packer, pl_module, plugin.train_step_context)
        self._packer.changes.enter_context(overriding(plugin, train_step_context=in_step))

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._packer:
            self._packer.check_loss()
            if pl_module.automatic_optimization:
                self._packer.put_down()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._close_packer()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close_packer()

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args, **kwargs)
        if self._packer:  # A step that is skipped has no backward pass.
            self._packer.put_down()


@contextmanager
def _with_rows(packer: Packer, module: pl.LightningModule, precision: Any) -> Iterator[None]:
    packer.take_up()
    with precision():
        yield
    if not module.automatic_optimization:
        packer.put_down()


class _Backward(BaseException):
    """Ends a step that optimizes manually, at its first loss."""


def _stop(loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Backward(loss)


def _loss_of(trainer: pl.Trainer, precision: Any, batch: Any) -> Any:
    module: Any = trainer.lightning_module
    batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
    takes_index = pl.utilities.signature_utils.is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
    with overriding(module, log=lambda *_, **__: None, manual_backward=_stop), running_whole(), precision():
        try:
            output = module.training_step(batch, *[0] * takes_index)
        except _Backward as stopped:
            return stopped.args[0]
    return output.get("loss") if isinstance(output, Mapping) else output
